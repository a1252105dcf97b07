//! The JSON types that a tool's schema allows at some position in its arguments.

use serde_json::Value;

/// Bounds a search through references, which may be cyclic.
const MAX_VISITS: usize = 256;
const MAX_LIST_ITEMS: usize = 1024;

/// One step from a value to a value inside it.
#[derive(Clone, Debug)]
pub(super) enum PathSegment {
    Key(String),
    Index(usize),
}

/// A set of JSON types.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Types(u8);

impl Types {
    const EMPTY: Self = Self(0);
    pub(super) const NULL: Self = Self(1);
    pub(super) const BOOLEAN: Self = Self(2);
    pub(super) const INTEGER: Self = Self(4);
    /// A number that is written with a fraction or an exponent.
    pub(super) const FLOAT: Self = Self(8);
    pub(super) const STRING: Self = Self(16);
    pub(super) const ARRAY: Self = Self(32);
    pub(super) const OBJECT: Self = Self(64);
    pub(super) const ANY: Self = Self(127);

    /// The types at `path` in the arguments whose schema is `root`.
    pub(super) fn at_path(root: &Value, path: &[PathSegment]) -> Self {
        TypeSearch { root, remaining_visits: MAX_VISITS, text: None }.visit(root, path).or_any()
    }

    /// Like `at_path`, but only the string if an `enum` or `const` there lists `text`.
    pub(super) fn for_text(root: &Value, path: &[PathSegment], text: &str) -> Self {
        let mut search = TypeSearch { root, remaining_visits: MAX_VISITS, text: Some(text) };
        let types = search.visit(root, path).or_any();
        if search.text.is_none() { Self::STRING } else { types }
    }

    pub fn allows_strings(self) -> bool {
        self.contains(Self::STRING)
    }

    pub(super) fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    pub(super) fn of_value(value: &Value) -> Self {
        match value {
            Value::Null => Self::NULL,
            Value::Bool(_) => Self::BOOLEAN,
            Value::Number(number) if number.is_f64() => Self::FLOAT,
            Value::Number(_) => Self::INTEGER,
            Value::String(text) => match metainfer_util::exact_number::get_digits(text) {
                Some(digits) if digits.contains(['.', 'e', 'E']) => Self::FLOAT,
                Some(_) => Self::INTEGER,
                None => Self::STRING,
            },
            Value::Array(_) => Self::ARRAY,
            Value::Object(_) => Self::OBJECT,
        }
    }

    /// Hand-written schemas also use Python's names.
    fn from_name(name: &Value) -> Self {
        match &*name.as_str().unwrap_or_default().to_ascii_lowercase() {
            "null" => Self::NULL,
            "boolean" | "bool" => Self::BOOLEAN,
            "integer" | "int" => Self::INTEGER,
            "number" | "float" => Self::INTEGER.union(Self::FLOAT),
            "string" | "str" => Self::STRING,
            "array" | "list" | "tuple" => Self::ARRAY,
            "object" | "dict" => Self::OBJECT,
            _ => Self::ANY,
        }
    }

    fn union(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    /// A schema that allows nothing gives no type information.
    fn or_any(self) -> Self {
        if self == Self::EMPTY { Self::ANY } else { self }
    }
}

struct TypeSearch<'a> {
    root: &'a Value,
    remaining_visits: usize,
    /// A string to look for among the constants. It is cleared when found.
    text: Option<&'a str>,
}

impl TypeSearch<'_> {
    /// The intersection over a schema's keywords, with the union over the branches of `anyOf` and `oneOf`.
    fn visit(&mut self, schema: &Value, path: &[PathSegment]) -> Types {
        if self.remaining_visits == 0 || !schema.is_object() {
            return if *schema == false { Types::EMPTY } else { Types::ANY };
        }
        self.remaining_visits -= 1;
        let mut types = self.visit_own_keywords(schema, path);
        for part in resolve_reference(schema, self.root).into_iter().chain(get_list(schema, "allOf")) {
            types.0 &= self.visit(part, path).0;
        }
        for branches in ["anyOf", "oneOf"].map(|keyword| get_list(schema, keyword)) {
            types.0 &= branches.map(|branch| self.visit(branch, path)).reduce(Types::union).unwrap_or(Types::ANY).0;
        }
        // OpenAPI's syntax for a union with null.
        if path.is_empty() && schema["nullable"] == true { types.union(Types::NULL) } else { types }
    }

    fn visit_own_keywords(&mut self, schema: &Value, path: &[PathSegment]) -> Types {
        let names = schema["type"].as_array().map_or(std::slice::from_ref(&schema["type"]), Vec::as_slice);
        let declared = names.iter().take(MAX_VISITS).map(Types::from_name).fold(Types::EMPTY, Types::union);
        let Some((segment, rest)) = path.split_first() else {
            let constants = || get_list(schema, "enum").chain(schema.get("const"));
            self.text =
                self.text.filter(|&text| !(declared.allows_strings() && constants().any(|value| *value == text)));
            // `1.0` equals a constant `1`.
            let widen = |types: Types| if types == Types::FLOAT { types.union(Types::INTEGER) } else { types };
            let constant_types = constants().map(Types::of_value).map(widen).reduce(Types::union);
            return constant_types.filter(|_| declared == Types::ANY).unwrap_or(declared);
        };
        let (container, child) = match segment {
            PathSegment::Key(key) => {
                let other = schema.get("additionalProperties").filter(|_| schema.get("patternProperties").is_none());
                (Types::OBJECT, schema["properties"].get(key).or(other))
            }
            PathSegment::Index(index) => {
                let positional = schema["prefixItems"].get(index).or(schema["items"].get(index));
                (Types::ARRAY, positional.or(schema.get("items")))
            }
        };
        if declared.contains(container) { self.visit(child.unwrap_or(&Value::Null), rest) } else { Types::EMPTY }
    }
}

/// The parameters that a tool's schema declares, also through references and combinators.
#[derive(Default)]
pub(super) struct DeclaredParameters<'a> {
    pub names: Vec<&'a str>,
    /// The schema allows additional properties.
    pub is_open: bool,
}

impl<'a> DeclaredParameters<'a> {
    pub fn from_schema(root: &'a Value) -> Self {
        let (mut declared, mut unvisited) = (Self::default(), vec![root]);
        for _ in 0..MAX_VISITS {
            let Some(schema) = unvisited.pop() else { break };
            let properties = schema["properties"].as_object().into_iter().flatten();
            declared.names.extend(properties.take(MAX_LIST_ITEMS).map(|(name, _)| name.as_str()));
            declared.is_open |= schema.get("patternProperties").is_some()
                || schema.get("additionalProperties").is_some_and(|other| *other != false);
            unvisited.extend(["allOf", "anyOf", "oneOf"].into_iter().flat_map(|keyword| get_list(schema, keyword)));
            unvisited.extend(resolve_reference(schema, root));
        }
        declared.is_open |= declared.names.is_empty();
        declared
    }
}

pub(super) fn get_list<'a>(schema: &'a Value, keyword: &str) -> impl Iterator<Item = &'a Value> + use<'a> {
    schema[keyword].as_array().into_iter().flatten().take(MAX_LIST_ITEMS)
}

fn resolve_reference<'a>(schema: &Value, root: &'a Value) -> Option<&'a Value> {
    let fragment = schema["$ref"].as_str()?.strip_prefix('#')?;
    root.pointer(&percent_encoding::percent_decode_str(fragment).decode_utf8().ok()?).or_else(|| root.pointer(fragment))
}
