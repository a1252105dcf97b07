//! Regular expressions for the values of `format`. Each matches only valid texts, though not every rare form of them.

/// `None` for a name that JSON Schema does not define, which is an annotation, and for `regex`.
pub(super) fn get_format_regex(name: &str) -> Option<String> {
    const TIME: &str = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)";
    const HOSTNAME_LABEL: &str = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?";
    const EMAIL_ATOM: &str = "[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]+";
    const EMAIL_LABEL: &str = "[A-Za-z0-9]+(-+[A-Za-z0-9]+)*";
    const OCTET: &str = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)";
    const JSON_POINTER: &str = "(/([^~/]|~[01])*)*";
    Some(match name {
        "date" => build_date_regex(),
        "time" => TIME.to_owned(),
        "date-time" => format!("{}T{TIME}", build_date_regex()),
        "duration" => {
            let time = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)";
            format!(r"P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({time})?|{time}|\d+W)")
        }
        "email" | "idn-email" => format!(r"{EMAIL_ATOM}(\.{EMAIL_ATOM})*@{EMAIL_LABEL}(\.{EMAIL_LABEL})*"),
        "hostname" | "idn-hostname" => format!(r"{HOSTNAME_LABEL}(\.{HOSTNAME_LABEL})*"),
        "ipv4" => format!(r"{OCTET}(\.{OCTET}){{3}}"),
        "ipv6" => build_ipv6_regex(),
        "uuid" => build_uuid_regex("[0-9A-Fa-f]", "[0-9A-Fa-f]"),
        "uuid1" | "uuid3" | "uuid4" | "uuid5" | "uuid6" | "uuid7" | "uuid8" => build_uuid_regex(&name[4..], "[89ABab]"),
        "uri" | "iri" => build_uri_regex(false),
        "uri-reference" | "iri-reference" => build_uri_regex(true),
        "uri-template" => r"([!#$&(-;=?-\[\]_a-z~]|%[0-9A-Fa-f]{2}|\{[+#./;?&]?\w+\*?(,\w+\*?)*\})*".to_owned(),
        "json-pointer" => JSON_POINTER.to_owned(),
        "relative-json-pointer" => format!(r"(0|[1-9]\d*)(#|{JSON_POINTER})"),
        _ => return None,
    })
}

fn build_date_regex() -> String {
    let year = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])";
    let multiple_of_four = "(0[48]|[2468][048]|[13579][26])";
    let leap_year = format!(r"(\d\d{multiple_of_four}|{multiple_of_four}00)");
    let month_and_day = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)";
    format!("({year}-{month_and_day}|{leap_year}-02-29)")
}

fn build_uuid_regex(version: &str, variant: &str) -> String {
    let digit = "[0-9A-Fa-f]";
    format!("{digit}{{8}}-{digit}{{4}}-{version}{digit}{{3}}-{variant}{digit}{{3}}-{digit}{{12}}")
}

/// Eight groups, or at most seven around `::`.
fn build_ipv6_regex() -> String {
    let group = "[0-9A-Fa-f]{1,4}";
    let format_groups = |min: usize, max: usize| match (min, max) {
        (_, 0) => String::new(),
        (0, _) => format!("({group}(:{group}){{0,{}}})?", max - 1),
        _ => format!("{group}(:{group}){{{}}}", max - 1),
    };
    let compressed = (0..8).map(|count| format!("|{}::{}", format_groups(count, count), format_groups(0, 7 - count)));
    format!("({}{})", format_groups(8, 8), compressed.collect::<String>())
}

/// After the grammar of RFC 3986.
fn build_uri_regex(allows_relative: bool) -> String {
    let format_character = |extra: &str| format!("([A-Za-z0-9._~!$&'()*+,;={extra}-]|%[0-9A-Fa-f]{{2}})");
    let [host, user, segment, first_segment, query] = ["", ":", ":@", "@", ":@/?"].map(format_character);
    let segments = format!("(/{segment}*)*");
    let authority = format!(r"//({user}*@)?(\[{}\]|{host}*)(:\d{{1,5}})?{segments}", build_ipv6_regex());
    let absolute_path = format!("/({segment}+{segments})?");
    let mut prefix = format!("[A-Za-z][A-Za-z0-9+.-]*:({authority}|{absolute_path}|{segment}+{segments})");
    if allows_relative {
        prefix += &format!("|{authority}|{absolute_path}|{first_segment}+{segments}|");
    }
    format!(r"({prefix})(\?{query}*)?(#{query}*)?")
}
