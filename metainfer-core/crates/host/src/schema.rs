//! Collects JSON schemas, and reduces them to the few kinds of type that the generators handle.

use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, SchemaGenerator};
use serde_json::Value;

use crate::arguments::GROUP_PREFIX;

#[derive(Clone, Copy)]
pub enum Language {
    Python,
    TypeScript,
}

/// A type that the bindings declare by name. An empty name or base stands for none in that language.
pub struct Export {
    pub schema: Value,
    pub is_input: bool,
    pub names: [String; 2],
    /// A hand-written base type with what only the binding handles, such as callbacks.
    pub bases: [&'static str; 2],
}

#[derive(Clone, PartialEq)]
pub enum Type {
    Any,
    Null,
    Boolean,
    Integer,
    Float,
    String,
    Path,
    Literal(Value),
    List(Box<Type>),
    Tuple(Vec<Type>),
    Map(Box<Type>),
    Union(Vec<Type>),
    Struct {
        bases: Vec<String>,
        fields: Vec<Field>,
    },
    /// An exported type, or source text that the schema specifies for the language.
    Named(String),
}

#[derive(Clone, PartialEq)]
pub struct Field {
    pub name: String,
    pub doc: String,
    pub value: Type,
    pub is_required: bool,
}

impl Type {
    pub fn list_variants(&self) -> &[Self] {
        if let Self::Union(variants) = self { variants } else { std::slice::from_ref(self) }
    }

    /// The fields of a struct, or of every variant of a union.
    pub fn list_fields(&self) -> Vec<&Field> {
        let variants = self.list_variants().iter();
        variants.flat_map(|variant| if let Self::Struct { fields, .. } = variant { &fields[..] } else { &[] }).collect()
    }

    pub fn new_union(types: impl IntoIterator<Item = Self>) -> Self {
        let mut variants = Vec::new();
        for variant in types.into_iter().flat_map(|member| member.list_variants().to_vec()) {
            if !variants.contains(&variant) {
                variants.push(variant);
            }
        }
        if variants.len() == 1 { variants.remove(0) } else { Self::Union(variants) }
    }

    pub fn without_null(&self) -> Self {
        Self::new_union(self.list_variants().iter().filter(|variant| **variant != Self::Null).cloned())
    }
}

pub struct Schemas {
    input: SchemaGenerator,
    output: SchemaGenerator,
    pub exports: Vec<Export>,
}

impl Schemas {
    pub fn new() -> Self {
        let settings = |path: &'static str| SchemaSettings::default().with(|new| new.definitions_path = path.into());
        let (input, output) = (settings("/input").for_deserialize(), settings("/output").for_serialize());
        Self { input: input.into_generator(), output: output.into_generator(), exports: Vec::new() }
    }

    pub fn add_input<T: JsonSchema>(&mut self) -> Value {
        self.input.subschema_for::<T>().into()
    }

    pub fn add_output<T: JsonSchema>(&mut self) -> Value {
        self.output.subschema_for::<T>().into()
    }

    /// The schema of one field of the struct that `schema` refers to.
    pub fn get_field_mut(&mut self, schema: &Value, field: &str) -> &mut Value {
        let (pool, name) = schema["$ref"].as_str().and_then(|reference| reference.rsplit_once('/')).unwrap();
        let generator = if pool == "#/input" { &mut self.input } else { &mut self.output };
        generator.definitions_mut()[name]["properties"].get_mut(field).expect(field)
    }

    /// The definition that `schema` refers to, if it is a reference.
    pub fn find_definition(&self, schema: &Value) -> Option<&Value> {
        let (pool, name) = schema["$ref"].as_str()?.rsplit_once('/')?;
        Some(&(if pool == "#/input" { &self.input } else { &self.output }).definitions()[name])
    }

    /// Without a `language`, no type is replaced by its name. Enums of strings are always expanded.
    pub fn resolve(&self, schema: &Value, language: Option<Language>) -> Type {
        let resolve = |schema| self.resolve(schema, language);
        if let Some(text) = language.and_then(|language| schema[["python", "typescript"][language as usize]].as_str()) {
            return Type::Named(text.into());
        }
        if let Some(definition) = self.find_definition(schema) {
            let export = self.exports.iter().find(|export| export.schema["$ref"] == schema["$ref"]);
            let name = export.zip(language).map(|(export, language)| &export.names[language as usize]);
            return match (name, resolve(definition)) {
                (Some(name), Type::Struct { .. }) if !name.is_empty() => Type::Named(name.clone()),
                (_, resolved) => resolved,
            };
        }
        if let Some(variants) = schema["anyOf"].as_array().or(schema["oneOf"].as_array()) {
            return Type::new_union(variants.iter().map(resolve));
        }
        if let Some(values) = schema["enum"].as_array() {
            return Type::new_union(values.iter().cloned().map(Type::Literal));
        }
        if let Some(value) = schema.get("const") {
            return Type::Literal(value.clone());
        }
        let kinds = schema["type"].as_array().map_or(std::slice::from_ref(&schema["type"]), Vec::as_slice);
        Type::new_union(kinds.iter().map(|kind| match kind.as_str() {
            Some("null") => Type::Null,
            Some("boolean") => Type::Boolean,
            Some("integer") => Type::Integer,
            Some("number") => Type::Float,
            Some("string") if schema["format"] == "path" => Type::Path,
            Some("string") => Type::String,
            Some("array") => match schema["prefixItems"].as_array() {
                Some(items) => Type::Tuple(items.iter().map(resolve).collect()),
                None => Type::List(resolve(&schema["items"]).into()),
            },
            Some("object") if schema["properties"].is_object() => self.resolve_struct(schema, language),
            Some("object") => Type::Map(resolve(&schema["additionalProperties"]).into()),
            _ => Type::Any,
        }))
    }

    /// An exported group becomes a base, and the fields of any other group are inlined.
    fn resolve_struct(&self, schema: &Value, language: Option<Language>) -> Type {
        let (mut bases, mut fields) = (Vec::new(), Vec::new());
        for (name, property) in schema["properties"].as_object().into_iter().flatten() {
            match (name.starts_with(GROUP_PREFIX), self.resolve(property, language)) {
                (true, Type::Named(base)) => bases.push(base),
                (true, Type::Struct { bases: group_bases, fields: group_fields }) => {
                    bases.extend(group_bases);
                    fields.extend(group_fields);
                }
                (_, value) => {
                    let is_required =
                        schema["required"].as_array().is_some_and(|names| names.contains(&name[..].into()));
                    let doc = Some(get_doc(property)).filter(|doc| !restates_name(doc, name)).unwrap_or_default();
                    fields.push(Field { name: name.clone(), doc, value, is_required });
                }
            }
        }
        Type::Struct { bases, fields }
    }

    /// The name, documentation and type of each export that `language` declares, with its hand-written base added.
    pub fn list_exports(&self, language: Language) -> impl Iterator<Item = (&Export, &str, String, Type)> {
        self.exports.iter().filter(move |export| !export.names[language as usize].is_empty()).map(move |export| {
            let definition = self.find_definition(&export.schema).expect("an exported type has a definition");
            let mut resolved = self.resolve(definition, Some(language));
            if let (Type::Struct { bases, .. }, base) = (&mut resolved, export.bases[language as usize]) {
                bases.extend((!base.is_empty()).then(|| base.into()));
            }
            (export, &export.names[language as usize][..], get_doc(definition), resolved)
        })
    }
}

/// Whether `doc` is no more than "The round's phase." is for the field `phase`. Rust's lints require such comments.
fn restates_name(doc: &str, name: &str) -> bool {
    let words: Vec<_> = doc.trim_end_matches('.').split(' ').filter(|word| !word.ends_with("'s")).collect();
    matches!(words[..], ["The" | "Its", noun] if noun == name)
}

/// The first paragraph of the doc comment, without rustdoc's links or the conventions of clap's help.
fn get_doc(schema: &Value) -> String {
    let mut doc = schema["description"].as_str().and_then(|text| text.split("\n\n").next()).unwrap_or("").to_owned();
    while let Some((before, rest)) = doc.split_once("](") {
        let (before, label) = before.rsplit_once('[').unwrap_or((before, ""));
        doc = format!("{before}{label}{}", rest.split_once(')').map_or("", |(_, after)| after));
    }
    let doc = doc.replace("[`", "`").replace("`]", "`").replace(". May be repeated", "");
    if doc.is_empty() || doc.ends_with('.') { doc } else { doc + "." }
}
