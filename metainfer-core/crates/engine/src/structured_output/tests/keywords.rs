//! The texts that single keywords allow.

use super::*;

fn parse(text: &str) -> Value {
    serde_json::from_str(text).unwrap()
}

#[test]
fn integers_of_64_bits_are_exact() {
    let harness = Harness::new();
    harness.assert_language(json!({"const": (1_u64 << 53) + 1}), &["9007199254740993"], &["9007199254740992"]);
    harness.assert_language(
        json!({"enum": [1234567890123456789_u64, {"id": [u64::MAX]}]}),
        &["1234567890123456789", r#"{"id": [18446744073709551615]}"#],
        &["1234567890123456768", "1234567890123456800", r#"{"id": [18446744073709551616]}"#],
    );
    harness.assert_language(
        json!({"type": "integer", "minimum": i64::MIN, "maximum": i64::MAX}),
        &["-9223372036854775808", "9223372036854775807", "0"],
        &["-9223372036854775809", "9223372036854775808", "01"],
    );
    harness.assert_language(
        json!({"type": "number", "exclusiveMinimum": u64::MAX - 2, "exclusiveMaximum": u64::MAX}),
        &["18446744073709551614"],
        &["18446744073709551613", "18446744073709551615", "18446744073709551614.5"],
    );
}

#[test]
fn larger_numbers_are_never_rounded_out_of_their_schema() {
    let harness = Harness::new();
    for schema in [r#"{"const": 18446744073709551617}"#, r#"{"enum": [[-9223372036854775809]]}"#] {
        let error = harness.compile(&parse(schema), Unsupported::Reject).err().unwrap();
        assert!(error.contains("beyond 64 bits"), "{error}");
    }
    let relaxed = harness.compile(&parse(r#"{"const": 18446744073709551617}"#), Unsupported::Ignore).unwrap();
    assert!(harness.accepts(&relaxed, "18446744073709551617"));
    harness.assert_language(
        parse(r#"{"type": "integer", "minimum": 100000000000000000001, "maximum": 199999999999999999999}"#),
        &["150000000000000000001"],
        &["100000000000000000000", "200000000000000000000"],
    );
}

#[test]
fn a_fraction_stays_in_bounds_as_a_double() {
    let harness = Harness::new();
    harness.assert_language(
        json!({"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1}),
        &["0.5", "0.000001", "0.9999990"],
        &["0", "0.0", "1", "0.99999999999999999999", "-0.1", "0."],
    );
    harness.assert_language(
        json!({"type": "number", "minimum": -2.25, "maximum": 0.125}),
        &["-2.25", "-2.2500", "-2.2", "-2", "0", "0.1", "0.12", "0.125"],
        &["-2.2501", "-3", "0.13", "0.1251", "1"],
    );
    for bound in [3.4028235e38, f64::MAX] {
        let schema = json!({"type": "number", "minimum": -bound, "maximum": bound});
        harness.assert_language(schema, &["-1.5", "340000000000000000000000000000000000000"], &["1e999"]);
    }
    harness.assert_language(json!({"minimum": 1, "exclusiveMinimum": true}), &["1.5"], &["1"]);
    harness.assert_language(json!({"const": 0.30000000000000004}), &["0.30000000000000004"], &["0.3"]);
}

#[test]
fn multiples_are_enumerated_or_matched_by_their_digits() {
    let harness = Harness::new();
    let few = json!({"type": "integer", "multipleOf": 1 << 30, "minimum": 1, "maximum": 1_u64 << 32});
    harness.assert_language(few, &["1073741824", "4294967296"], &["0", "1073741825"]);
    harness.assert_language(json!({"multipleOf": 25_000_000}), &["0", "-75000000", "1225000000"], &["5000000", "25"]);
    harness.assert_language(json!({"items": {"multipleOf": 60, "minimum": 1}}), &["[ 60 , 3600 ]"], &["[0]", "[90]"]);
    let cents = json!({"type": "number", "multipleOf": 0.01, "exclusiveMinimum": 0});
    harness.assert_language(cents, &["0.01", "19.99", "5", "2.5"], &["0", "0.001"]);
}

#[test]
fn patterns_are_read_as_ecma_262() {
    let harness = Harness::new();
    let zod_email = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$";
    let pydantic_decimal = r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)";
    for (pattern, accepted, rejected) in [
        (zod_email, "a.b@c.de", "a..b@c.de"),
        (pydantic_decimal, "-12.5", "+."),
        (r"^[\w-.[&&]+$", "a-.[&", "é"),
        (r"^\W\S$", "，é", "éé"),
        (r#"^{"\\\/[^]$"#, "{\"\\/\n", "{\"\\/"),
        (r"(^|,)b(?<name>c)$", "a,bc", "abc"),
        (r"^\p{Script=Han}{1,50}\u{1F600}?$", "名字😀", "a"),
    ] {
        let [accepted, rejected] = [accepted, rejected].map(|text| Value::from(text).to_string());
        harness.assert_language(json!({"type": "string", "pattern": pattern}), &[&accepted], &[&rejected]);
    }
}

#[test]
fn formats_are_enforced_and_unknown_ones_are_annotations() {
    let harness = Harness::new();
    for (format, accepted, rejected) in [
        ("date", "2000-02-29", "1900-02-29"),
        ("date-time", "2026-12-31T23:59:59.5+08:00", "2026-11-31T23:59:59Z"),
        ("duration", "P1DT2H", "PT"),
        ("hostname", "a-b.example", "a-.example"),
        ("ipv6", "fe80::1", "1::2::3"),
        ("uri", "https://user@example.com:8080/a%20b?c=d#e", "/a"),
        ("uri-reference", "../a?b", "a b"),
        ("uri-template", "/users/{id}{?page,size}", "{"),
        ("json-pointer", "/a~1b/0", "/~"),
    ] {
        let [accepted, rejected] = [accepted, rejected].map(|text| Value::from(text).to_string());
        harness.assert_language(json!({"type": "string", "format": format}), &[&accepted], &[&rejected]);
    }
    let annotated = json!({"type": "string", "format": "int64", "maxLength": (1_u64 << 53) - 1});
    harness.assert_language(annotated, &[r#""1""#], &["1"]);
    harness.assert_language(json!({"format": "time", "pattern": r"^\d\d:\d\d$"}), &[r#""12:30""#], &[r#""12""#]);
}

#[test]
fn references_and_annotations_are_read_as_generators_write_them() {
    let schema = json!({
        "$schema": "http://json-schema.org/draft-07/schema#", "$id": "urn:tree", "x-guidance": {"never": 1},
        "type": "object", "required": ["title"], "additionalProperties": false,
        "definitions": {"名字": {"type": "string", "pattern": "^[a-z]+$", "$id": "#/name"}},
        "properties": {
            "title": {"$ref": "#/definitions/名字", "description": "A property that is named like an annotation."},
            "$ref": {"anyOf": [{"not": {}}, {"$ref": "#/definitions/%E5%90%8D%E5%AD%97"}]},
            "children": {"type": "array", "items": {"$ref": "#", "maxProperties": 1}, "uniqueItems": false},
            "marks": {"propertyNames": {"type": "string"}, "additionalProperties": {"const": {"$ref": "x"}}},
        },
    });
    Harness::new().assert_language(
        schema,
        &[r#"{"title": "a", "$ref": "b", "children": [{"title": "c"}], "marks": {"k": {"$ref": "x"}}}"#],
        &[r#"{"title": "A"}"#, r#"{"title": "a", "children": [{}]}"#, r#"{"title": "a", "$ref": 1}"#],
    );
}

#[test]
fn a_reference_below_an_id_resolves_in_that_schema_first() {
    let schema = json!({"$defs": {"n": {"const": 1}}, "type": "array", "minItems": 2, "items": false, "prefixItems": [
        {"$id": "urn:own", "$defs": {"n": {"const": 2}}, "$ref": "#/$defs/n"},
        {"$id": "urn:none", "$ref": "#/$defs/n"},
    ]});
    Harness::new().assert_language(schema, &["[2, 1]"], &["[1, 1]"]);
}

#[test]
fn a_comma_is_allowed_only_if_a_property_can_follow() {
    let harness = Harness::new();
    let schema = |extra: Value| {
        let mut schema =
            json!({"properties": {"size": {"enum": [1, 2]}}, "required": ["size"], "additionalProperties": false});
        schema["allOf"] = json!([{"type": "object"}]);
        extra.as_object().unwrap().iter().for_each(|(keyword, value)| schema[keyword] = value.clone());
        schema
    };
    for extra in [
        json!({"patternProperties": {"^size$": {"type": "integer"}}}),
        json!({"patternProperties": {"^s[i]ze$": {"type": "integer"}}}),
        json!({"additionalProperties": true, "propertyNames": {"const": "size"}}),
        json!({
            "additionalProperties": {"$ref": "#/$defs/loop"},
            "$defs": {"loop": {"type": "array", "minItems": 1, "items": {"$ref": "#/$defs/loop"}}},
        }),
    ] {
        let mut matcher = harness.compile(&schema(extra), Unsupported::Reject).unwrap();
        harness.tokenizer.encode(r#"{"size": 1"#).unwrap().into_iter().for_each(|id| matcher.advance(id).unwrap());
        let [comma, brace] =
            [",", "}"].map(|text| matcher.allowed.is_allowed(harness.tokenizer.encode(text).unwrap()[0]));
        assert!(!comma && brace);
    }
}

#[test]
fn an_additional_property_cannot_respell_a_listed_name() {
    Harness::new().assert_language(
        json!({"properties": {"a": {"type": "integer"}}}),
        &[r#"{"a": 1, "b": "x"}"#],
        &[r#"{"\u0061": "x"}"#, r#"{"b": 1, "a": "x"}"#],
    );
}

#[test]
fn unenforceable_keyword_is_rejected_by_name_or_ignored() {
    let harness = Harness::new();
    for (schema, keyword, text) in [
        (json!({"type": "array", "uniqueItems": true}), "uniqueItems", "[1]"),
        (json!({"not": {"type": "null"}}), "not", "1"),
        (json!({"type": "string", "pattern": "(?<!x)a"}), "pattern", r#""a""#),
        (json!({"type": "string", "pattern": r"(a)\1\b"}), "pattern", r#""aa""#),
        (json!({"type": "string", "pattern": "a.{30}$"}), "pattern", r#""a""#),
        (json!({"type": "string", "pattern": "^(?=(a{1009})*$)(a{1013})+$|^b$"}), "pattern", r#""b""#),
        (json!({"type": "string", "format": "regex"}), "format", r#""a""#),
        (json!({"type": "integer", "multipleOf": 1 << 30}), "multipleOf", "1073741824"),
        (json!({"type": "object", "minProperties": 2}), "minProperties", r#"{"a":1,"b":2}"#),
        (json!({"oneOf": [{"type": "integer"}, {"type": "number"}]}), "oneOf", "1.5"),
        (json!({"patternProperties": {r"\ba": {}}, "additionalProperties": false}), "patternProperties", r#"{"a":1}"#),
        (json!({"$ref": "other.json#/a"}), "$ref", "1"),
    ] {
        let error = harness.compile(&schema, Unsupported::Reject).err().unwrap_or_else(|| panic!("accepted {schema}"));
        assert!(error.starts_with(&format!("`{keyword}` cannot be enforced")), "{error}");
        assert!(harness.accepts(&harness.compile(&schema, Unsupported::Ignore).unwrap(), text), "{schema}");
    }
}
