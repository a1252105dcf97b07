//! Renders TypeScript declarations, and the shapes that tell the Node package which keys to convert to camelCase.

use serde_json::{Value, json};

use super::exports::{list_progress_schemas, list_role_call_schemas};
use crate::schema::{Field, Language, Schemas, Type};

pub fn render_types(schemas: &Schemas) -> String {
    let mut source = String::new();
    for (export, name, doc, exported) in schemas.list_exports(Language::TypeScript) {
        // Output documentation may quote a key of stored data, which keeps its spelling.
        let renamed_fields = if export.is_input { exported.list_fields() } else { Vec::new() };
        source += &format!("\n{}", render_doc(&doc, &renamed_fields, ""));
        let Type::Struct { bases, fields } = &exported else {
            let variants = exported.list_variants().iter().map(|variant| render_type(variant, export.is_input));
            let (start, separator) = if renamed_fields.is_empty() { (" ", " | ") } else { ("\n  | ", "\n  | ") };
            source += &format!("export type {name} ={start}{};\n", variants.collect::<Vec<_>>().join(separator));
            continue;
        };
        let bases = if bases.is_empty() { String::new() } else { format!(" extends {}", bases.join(", ")) };
        source += &format!("export interface {name}{bases} {{");
        for field in fields {
            let doc = render_doc(&field.doc, &renamed_fields, "  ");
            source += &format!("\n{doc}  {};", render_field(field, export.is_input));
        }
        source += if fields.is_empty() { "}\n" } else { "\n}\n" };
    }
    source
}

fn to_camel_case(name: &str) -> String {
    let capitalize = |word: &str| word[..1].to_uppercase() + &word[1..];
    name.split('_').enumerate().map(|(index, word)| if index == 0 { word.into() } else { capitalize(word) }).collect()
}

/// Also converts the names of `fields` where `doc` quotes them.
fn render_doc(doc: &str, fields: &[&Field], indent: &str) -> String {
    let doc = fields.iter().fold(doc.replace("*/", "*\\/"), |doc, field| {
        doc.replace(&format!("`{}`", field.name), &format!("`{}`", to_camel_case(&field.name)))
    });
    if doc.is_empty() { doc } else { format!("{indent}/** {} */\n", doc.replace('\n', &format!("\n{indent} * "))) }
}

fn render_field(field: &Field, is_input: bool) -> String {
    let (suffix, value) = if field.is_required { ("", field.value.clone()) } else { ("?", field.value.without_null()) };
    format!("{}{suffix}: {}", to_camel_case(&field.name), render_type(&value, is_input))
}

fn render_type(value: &Type, is_input: bool) -> String {
    let render_all = |types: &[Type]| types.iter().map(|item| render_type(item, is_input)).collect::<Vec<_>>();
    let modifier = if is_input { "readonly " } else { "" };
    match value {
        Type::Any => "any".into(),
        Type::Null => "null".into(),
        Type::Boolean => "boolean".into(),
        Type::Integer | Type::Float => "number".into(),
        Type::String | Type::Path => "string".into(),
        Type::Literal(literal) => literal.to_string(),
        Type::List(item) if is_input && **item != Type::Integer => {
            format!("{0} | readonly {0}[]", render_type(item, true))
        }
        Type::List(item) if item.list_variants().len() > 1 => format!("{modifier}({})[]", render_type(item, is_input)),
        Type::List(item) => format!("{modifier}{}[]", render_type(item, is_input)),
        Type::Tuple(items) => format!("[{}]", render_all(items).join(", ")),
        Type::Map(item) if **item == Type::Any => "Data".into(),
        Type::Map(item) => format!("Record<string, {}>", render_type(item, is_input)),
        Type::Union(variants) => render_all(variants).join(" | "),
        Type::Struct { fields, .. } => {
            let fields: Vec<_> = fields.iter().map(|field| render_field(field, is_input)).collect();
            format!("{{ {} }}", fields.join("; "))
        }
        Type::Named(name) => name.clone(),
    }
}

pub fn render_shapes(schemas: &mut Schemas) -> String {
    let (progress, role_calls) = (list_progress_schemas(schemas), list_role_call_schemas(schemas));
    let mut source = format!("\n/** @type {{Shape}} */\nexports.PROGRESS = {};\n", get_shape(schemas, &progress));
    source += &format!("\n/** @type {{Shape}} */\nexports.ROLE_CALL = {};\n", get_shape(schemas, &role_calls));
    source += "\n/** @type {Record<string, { input: Shape, output: Shape }>} */\nexports.OPERATIONS = {\n";
    for operation in crate::list_operations() {
        let (input, output) = operation.handler.get_schemas(schemas);
        // Arguments are always a struct, although one without fields has the schema of a map.
        let input = get_shape(schemas, &[input, json!({"type": "object", "properties": {}})]);
        let output = get_shape(schemas, &[output]);
        if input != json!({}) || output != json!({}) {
            source += &format!("  {:?}: {{ input: {input}, output: {output} }},\n", operation.name);
        }
    }
    source + "};\n"
}

/// The shape of a value that matches any of `alternatives`. See `Shape` in `shapes.js`.
fn get_shape(schemas: &Schemas, alternatives: &[Value]) -> Value {
    let mut shape = Value::Null;
    alternatives.iter().for_each(|schema| merge_shape(&mut shape, &schemas.resolve(schema, None)));
    shape
}

fn merge_shape(shape: &mut Value, value: &Type) {
    match value {
        Type::List(item) => merge_shape(shape, item),
        Type::Tuple(items) | Type::Union(items) => items.iter().for_each(|item| merge_shape(shape, item)),
        Type::Struct { fields, .. } => {
            let mut nested = shape.as_object().cloned().unwrap_or_default();
            for field in fields {
                merge_shape(nested.entry(&field.name).or_insert(Value::Null), &field.value);
            }
            nested.retain(|_, shape| !shape.is_null());
            *shape = nested.into();
        }
        _ => {}
    }
}
