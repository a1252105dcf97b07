//! Renders options as `TypedDict`s and results as dataclasses.

use crate::schema::{Field, Language, Schemas, Type};

pub fn render_options(schemas: &Schemas) -> String {
    let mut source = String::new();
    for (_, name, doc, exported) in schemas.list_exports(Language::Python).filter(|(export, ..)| export.is_input) {
        let Some((bases, fields)) = merge_variants(&exported) else {
            source += &format!("\n\n{name}: TypeAlias = {}\n", render_type(&exported, true));
            continue;
        };
        let bases = if bases.is_empty() { "TypedDict".into() } else { bases.join(", ") };
        source += &render_class(&format!("class {name}({bases}, total=False):"), &doc, &fields, |field| {
            let name = if field.name == "from" { "from_" } else { &field.name };
            let value = render_type(&field.value.without_null(), true);
            if field.is_required {
                format!("{name}: Required[{value}]")
            } else {
                format!("{name}: {}", allow_none(value))
            }
        });
    }
    source
}

pub fn render_results(schemas: &Schemas) -> String {
    let mut source = String::new();
    for (_, name, doc, exported) in schemas.list_exports(Language::Python).filter(|(export, ..)| !export.is_input) {
        let Type::Struct { bases, mut fields } = exported else { panic!("the result {name} is not a struct") };
        let bases = if bases.is_empty() { String::new() } else { format!("({})", bases.join(", ")) };
        // Fields with defaults must come last.
        fields.sort_by_key(|field| !field.is_required);
        source += &render_class(&format!("@dataclass(frozen=True)\nclass {name}{bases}:"), &doc, &fields, |field| {
            if field.is_required {
                format!("{}: {}", field.name, render_type(&field.value, false))
            } else {
                format!("{}: {} = None", field.name, allow_none(render_type(&field.value.without_null(), false)))
            }
        });
    }
    source
}

/// Merges the variants of a tagged enum into one struct, since a caller builds it as a plain dict.
fn merge_variants(exported: &Type) -> Option<(Vec<String>, Vec<Field>)> {
    let (mut all_bases, mut all_fields) = (Vec::new(), Vec::<Field>::new());
    for (index, variant) in exported.list_variants().iter().enumerate() {
        let Type::Struct { bases, fields } = variant else { return None };
        all_bases.extend_from_slice(bases);
        for merged in &mut all_fields {
            merged.is_required &= fields.iter().any(|field| field.name == merged.name && field.is_required);
        }
        for field in fields {
            match all_fields.iter_mut().find(|merged| merged.name == field.name) {
                Some(merged) => merged.value = Type::new_union([merged.value.clone(), field.value.clone()]),
                None => all_fields.push(Field { is_required: field.is_required && index == 0, ..field.clone() }),
            }
        }
    }
    Some((all_bases, all_fields))
}

fn render_class(header: &str, doc: &str, fields: &[Field], render_field: impl Fn(&Field) -> String) -> String {
    let render_doc = |doc: &str| match doc {
        "" => String::new(),
        _ => format!("    \"\"\"{}\"\"\"\n", doc.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\n    ")),
    };
    let fields = fields.iter().map(|field| format!("    {}\n{}", render_field(field), render_doc(&field.doc)));
    let sections = [render_doc(doc), fields.collect()].into_iter().filter(|section| !section.is_empty());
    format!("\n\n{header}\n{}", sections.collect::<Vec<_>>().join("\n"))
}

fn allow_none(rendered: String) -> String {
    if rendered == "Any" { rendered } else { format!("{rendered} | None") }
}

fn render_type(value: &Type, is_input: bool) -> String {
    let (list, map, path) = if is_input { ("Sequence", "Mapping", "StrPath") } else { ("list", "dict", "Path") };
    match value {
        Type::Any => "Any".into(),
        Type::Null => "None".into(),
        Type::Boolean => "bool".into(),
        Type::Integer => "int".into(),
        Type::Float => "float".into(),
        Type::String => "str".into(),
        Type::Path => path.into(),
        Type::Literal(literal) => format!("Literal[{literal}]"),
        Type::List(item) if is_input && **item != Type::Integer => {
            format!("{0} | {list}[{0}]", render_type(item, true))
        }
        Type::List(item) => format!("{list}[{}]", render_type(item, is_input)),
        Type::Tuple(items) => format!("{list}[{}]", render_type(&Type::new_union(items.clone()), is_input)),
        Type::Map(item) => format!("{map}[str, {}]", render_type(item, is_input)),
        Type::Struct { .. } => format!("{map}[str, Any]"),
        Type::Named(name) => name.clone(),
        Type::Union(variants) => {
            let variants: Vec<_> = variants.iter().map(|variant| render_type(variant, is_input)).collect();
            variants.join(" | ").replace("\"] | Literal[", "\", ")
        }
    }
}
