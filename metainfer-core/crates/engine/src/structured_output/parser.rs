//! Parses a caller's JSON schema into subschemas that refer to each other by index. Annotations are dropped, sizes are
//! checked, and a keyword that cannot be enforced is rejected or ignored.

use std::collections::HashMap;
use std::rc::Rc;

use percent_encoding::percent_decode_str;
use serde_json::{Map, Value, json};

use super::dialect::Approximation;
use super::formats::get_format_regex;
use super::number::{Bound, Divisor, Numeric};
use super::pattern::{StringRegex, compile_format, compile_pattern};
use super::subschema::{ANY, CountRange, NEVER, Part, PatternProperty, SchemaId, Subschema, types};
use super::{Budget, Unsupported};

/// Schemas inside each other, as written.
const MAX_DEPTH: usize = 32;
/// The same, when references are followed.
pub(super) const MAX_REFERENCE_DEPTH: usize = 192;
const MAX_SCHEMAS: usize = 10_000;
const MAX_PROPERTIES: usize = 1000;
/// Each is intersected with every other.
const MAX_PATTERN_PROPERTIES: usize = 16;
const MAX_LITERAL_BYTES: usize = 256 << 10;
/// No completion has this many characters or items, so a larger maximum needs no counting.
const MAX_COUNTED: f64 = (1 << 26) as f64;
/// Lark's repetitions are `i32`.
const MAX_MINIMUM: f64 = (1 << 30) as f64;
/// The steps that the memory of a subschema is charged as.
const SUBSCHEMA_STEPS: usize = 32;
const UNSUPPORTED_KEYWORDS: &str = "$dynamicRef $recursiveRef contains dependencies dependentRequired \
    dependentSchemas if not unevaluatedItems unevaluatedProperties uniqueItems";

/// Returns all subschemas, and the index of `schema`. References point into `root`.
pub(super) fn parse_schema(
    schema: &Value,
    root: &Value,
    unsupported: Unsupported,
    budget: &mut Budget,
) -> Result<(Vec<Subschema>, SchemaId), String> {
    let subschemas = vec![Subschema::default(), Subschema::with_types(0)];
    let (references, regexes) = Default::default();
    let mut resources = HashMap::new();
    budget.charge_steps(index_nested_references(root, None, &mut resources) / 8)?;
    let mut parser =
        Parser { root, resources, unsupported, budget, subschemas, references, regexes, count: 0, literal_bytes: 0 };
    let id = parser.parse(schema, Depth::default())?;
    Ok((parser.subschemas, id))
}

/// Adds each `$ref` below an `$id` to `resources`, and returns the number of values visited.
fn index_nested_references<'a>(
    value: &'a Value,
    resource: Option<&'a Value>,
    resources: &mut HashMap<*const Value, &'a Value>,
) -> usize {
    let resource =
        value["$id"].as_str().filter(|id| !id.is_empty() && !id.starts_with('#')).map(|_| value).or(resource);
    resources.extend(value.get("$ref").map(std::ptr::from_ref).zip(resource));
    let children = value.as_array().into_iter().flatten().chain(value.as_object().into_iter().flat_map(Map::values));
    1 + children.map(|child| index_nested_references(child, resource, resources)).sum::<usize>()
}

#[derive(Clone, Copy, Default)]
struct Depth {
    as_written: usize,
    through_references: usize,
}

impl Depth {
    fn enter_constant(self) -> Result<Self, String> {
        if self.through_references >= MAX_REFERENCE_DEPTH {
            return Err(format!("the schema has a constant below {MAX_REFERENCE_DEPTH} levels of nesting"));
        }
        Ok(Self { through_references: self.through_references + 1, ..self })
    }
}

struct Parser<'a> {
    root: &'a Value,
    /// The nearest schema with an `$id` around a `$ref`, by the address of the reference.
    resources: HashMap<*const Value, &'a Value>,
    unsupported: Unsupported,
    budget: &'a mut Budget,
    subschemas: Vec<Subschema>,
    /// By the address of the target.
    references: HashMap<*const Value, SchemaId>,
    /// By keyword and value.
    regexes: HashMap<(&'static str, String), Option<Rc<StringRegex>>>,
    count: usize,
    literal_bytes: usize,
}

impl Parser<'_> {
    fn add_subschema(&mut self, subschema: Subschema) -> Result<SchemaId, String> {
        self.budget.charge_steps(SUBSCHEMA_STEPS)?;
        self.subschemas.push(subschema);
        Ok(self.subschemas.len() - 1)
    }

    fn add_parts(&mut self, parts: Vec<Part>) -> Result<SchemaId, String> {
        match parts[..] {
            [Part::All(id)] => Ok(id),
            _ => self.add_subschema(Subschema { parts, ..Subschema::default() }),
        }
    }

    fn count_literal(&mut self, bytes: usize) -> Result<(), String> {
        self.literal_bytes += bytes;
        if self.literal_bytes > MAX_LITERAL_BYTES {
            let limit = MAX_LITERAL_BYTES;
            return Err(format!(
                "the schema's names, constants and patterns have too many bytes; the limit is {limit}"
            ));
        }
        self.budget.charge_steps(1 + bytes / 8)
    }

    fn parse(&mut self, schema: &Value, parent: Depth) -> Result<SchemaId, String> {
        let depth = Depth { as_written: parent.as_written + 1, through_references: parent.through_references + 1 };
        self.count += 1;
        for (unit, count, limit) in [
            ("levels of nesting", depth.as_written, MAX_DEPTH),
            ("levels of nesting through `$ref`", depth.through_references, MAX_REFERENCE_DEPTH),
            ("subschemas", self.count, MAX_SCHEMAS),
        ] {
            if count > limit {
                return Err(format!("the schema has more than {limit} {unit}"));
            }
        }
        let keywords = match schema {
            Value::Bool(is_satisfiable) => return Ok(if *is_satisfiable { ANY } else { NEVER }),
            Value::Object(keywords) => keywords,
            _ => return Err("a schema must be an object, true or false".to_owned()),
        };
        self.budget.charge_steps(1 + keywords.len())?;
        let mut subschema = Box::<Subschema>::default();
        for (keyword, value) in keywords {
            if is_placeholder(keyword, value)
                || self.parse_applicator(&mut subschema.parts, keyword, keywords, depth)?
            {
                continue;
            }
            let is_scalar_keyword = match self.parse_scalar_keyword(&mut subschema, keyword, keywords) {
                // Such as `"type": "dict"` in a tool that was written by hand.
                Err(_) if self.unsupported == Unsupported::Ignore => continue,
                result => result?,
            };
            if is_scalar_keyword || self.parse_container_keyword(&mut subschema, keyword, keywords, depth)? {
                // The properties of merged schemas are generated in the order of these parts.
                subschema.parts.retain(|part| keyword != "properties" || *part != Part::Constraints);
                if !subschema.parts.contains(&Part::Constraints) {
                    subschema.parts.push(Part::Constraints);
                }
            }
        }
        if let Some(patterns) = keywords.get("patternProperties").filter(|patterns| !patterns.is_null()) {
            self.parse_pattern_properties(&mut subschema, patterns, depth)?;
        }
        match subschema.parts[..] {
            [] => Ok(ANY),
            [Part::All(id)] => Ok(id),
            _ => self.add_subschema(*subschema),
        }
    }

    fn parse_list(&mut self, keyword: &str, schemas: &Value, depth: Depth) -> Result<Vec<SchemaId>, String> {
        get_list(keyword, schemas)?.iter().map(|schema| self.parse(schema, depth)).collect()
    }

    /// Returns whether `keyword` applies other schemas to the same value.
    fn parse_applicator(
        &mut self,
        parts: &mut Vec<Part>,
        keyword: &str,
        keywords: &Map<String, Value>,
        depth: Depth,
    ) -> Result<bool, String> {
        let value = &keywords[keyword];
        match keyword {
            "$ref" => parts.push(Part::All(self.parse_reference(value, depth)?)),
            "allOf" => parts.extend(self.parse_list(keyword, value, depth)?.into_iter().map(Part::All)),
            "anyOf" => parts.push(Part::AnyOf(self.parse_list(keyword, value, depth)?)),
            "oneOf" => {
                parts.push(Part::OneOf(self.parse_list(keyword, value, depth)?));
                // pydantic does not list a discriminator that has a default as required, yet needs it.
                if let Some(name @ Value::String(_)) = keywords.get("discriminator").map(|tag| &tag["propertyName"]) {
                    parts.push(Part::All(self.parse(&json!({"required": [name]}), depth)?));
                }
            }
            "const" => parts.push(self.parse_constants(keyword, std::slice::from_ref(value), depth)?),
            "enum" => parts.push(self.parse_constants(keyword, get_list(keyword, value)?, depth)?),
            "not" if *value == true || value.as_object().is_some_and(Map::is_empty) => parts.push(Part::All(NEVER)),
            "not" | "uniqueItems" if *value == false => {}
            "unevaluatedItems" | "unevaluatedProperties" if *value == true => {}
            _ if UNSUPPORTED_KEYWORDS.split(' ').any(|unsupported| unsupported == keyword) => {
                self.unsupported.report(keyword, "the keyword is not supported")?;
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// Returns whether `keyword` is one that this function knows.
    fn parse_scalar_keyword(
        &mut self,
        subschema: &mut Subschema,
        keyword: &str,
        keywords: &Map<String, Value>,
    ) -> Result<bool, String> {
        let value = &keywords[keyword];
        match keyword {
            "type" => subschema.types = Some(types::parse(value)?),
            "minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum" => {
                let (is_upper, is_exclusive) = (keyword.ends_with("aximum"), keyword.starts_with("exclusive"));
                // In draft 4 an exclusive keyword is a flag on the other one.
                let bound = match value {
                    Value::Bool(true) if is_exclusive => keywords.get(if is_upper { "maximum" } else { "minimum" }),
                    Value::Bool(false) if is_exclusive => None,
                    _ => Some(value),
                };
                if let Some(bound) = bound {
                    let bound = bound.as_number().ok_or_else(|| format_type_error(keyword, "a number"))?;
                    subschema.numbers.bounds.push(Bound::new(bound, is_upper, is_exclusive));
                }
            }
            "multipleOf" => {
                let number = value.as_number().filter(|number| number.as_f64() > Some(0.0));
                match Divisor::new(number.ok_or_else(|| format_type_error(keyword, "a positive number"))?) {
                    Some(divisor) => subschema.numbers.divisors.push(divisor),
                    None => self.unsupported.report(keyword, "its value has too many digits")?,
                }
            }
            "minLength" | "maxLength" => self.parse_count(&mut subschema.length, keyword, value)?,
            "pattern" => subschema.pattern = self.compile_regex("pattern", value)?,
            "format" => subschema.format = self.compile_regex("format", value)?,
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// Returns whether `keyword` is one that this function knows.
    fn parse_container_keyword(
        &mut self,
        subschema: &mut Subschema,
        keyword: &str,
        keywords: &Map<String, Value>,
        depth: Depth,
    ) -> Result<bool, String> {
        let (value, has_tuple_items) = (&keywords[keyword], keywords.get("items").is_some_and(Value::is_array));
        match keyword {
            "minItems" | "maxItems" => self.parse_count(&mut subschema.item_count, keyword, value)?,
            "minProperties" | "maxProperties" => self.parse_count(&mut subschema.property_count, keyword, value)?,
            "items" if has_tuple_items => subschema.prefix_items = self.parse_list(keyword, value, depth)?,
            "prefixItems" if !has_tuple_items => subschema.prefix_items = self.parse_list(keyword, value, depth)?,
            "additionalItems" if has_tuple_items => subschema.items = self.parse(value, depth)?,
            "items" => subschema.items = self.parse(value, depth)?,
            "properties" => {
                for (name, schema) in get_entries(keyword, value)? {
                    self.count_literal(name.len())?;
                    subschema.insert_property(name, self.parse(schema, depth)?);
                }
            }
            "required" => {
                let names = get_list(keyword, value)?;
                check_entry_count(keyword, names.len(), MAX_PROPERTIES)?;
                for name in names {
                    let name = name.as_str().ok_or_else(|| format_type_error(keyword, "a list of strings"))?;
                    self.count_literal(name.len())?;
                    subschema.required.push(name.to_owned());
                }
            }
            "additionalProperties" => subschema.additional_properties = self.parse(value, depth)?,
            "propertyNames" => subschema.property_names = self.parse(value, depth)?,
            "patternProperties" => {}
            _ => return Ok(false),
        }
        Ok(true)
    }

    fn parse_count(&self, range: &mut CountRange, keyword: &str, value: &Value) -> Result<(), String> {
        let count = value.as_f64().filter(|count| *count >= 0.0 && count.fract() == 0.0);
        let count = count.ok_or_else(|| format_type_error(keyword, "a non-negative integer"))?;
        if keyword.starts_with("max") {
            range.max = (count <= MAX_COUNTED).then_some(count as usize);
        } else if count <= MAX_MINIMUM {
            range.min = count as usize;
        } else {
            self.unsupported.report(keyword, &format!("its value exceeds {MAX_MINIMUM}"))?;
        }
        Ok(())
    }

    fn compile_regex(&mut self, keyword: &'static str, value: &Value) -> Result<Option<Rc<StringRegex>>, String> {
        let source = value.as_str().ok_or_else(|| format_type_error(keyword, "a string"))?;
        self.count_literal(source.len())?;
        let key = (keyword, source.to_owned());
        if !self.regexes.contains_key(&key) {
            let result = match (keyword, source) {
                ("pattern", _) => compile_pattern(source, Approximation::Subset, self.budget).map(Some),
                (_, "regex") => Err("the format `regex` is not supported".to_owned()),
                _ => get_format_regex(source).map(|regex| compile_format(&regex, self.budget)).transpose(),
            };
            let regex = result.or_else(|reason| self.unsupported.report(keyword, &reason).map(|()| None))?;
            self.regexes.insert(key.clone(), regex.map(Rc::new));
        }
        Ok(self.regexes[&key].clone())
    }

    fn parse_pattern_properties(
        &mut self,
        subschema: &mut Subschema,
        value: &Value,
        depth: Depth,
    ) -> Result<(), String> {
        let keyword = "patternProperties";
        for (source, schema) in get_entries(keyword, value)? {
            self.count_literal(source.len())?;
            let id = self.parse(schema, depth)?;
            if let Some(names) = parse_literal_names(source) {
                for name in names {
                    let listed = subschema.properties.get(name).copied().unwrap_or(ANY);
                    subschema.insert_property(name, self.add_parts(vec![Part::All(listed), Part::All(id)])?);
                }
                continue;
            }
            let mut compile =
                |approximation| compile_pattern(source, approximation, self.budget).map(|regex| regex.json);
            let regexes = check_entry_count(keyword, subschema.pattern_properties.len() + 1, MAX_PATTERN_PROPERTIES)
                .and_then(|()| Ok((compile(Approximation::Subset)?, compile(Approximation::Superset)?)));
            match regexes {
                Ok((subset, superset)) => subschema.pattern_properties.push(PatternProperty { subset, superset, id }),
                Err(reason) => {
                    self.unsupported.report(keyword, &reason)?;
                    // The names that match must stay possible.
                    subschema.additional_properties = ANY;
                }
            }
        }
        Ok(())
    }

    fn parse_constants(&mut self, keyword: &str, values: &[Value], depth: Depth) -> Result<Part, String> {
        let (mut scalars, mut options) = (Vec::new(), Vec::new());
        for value in values {
            self.count_literal(value.as_str().map_or(0, str::len) + 2)?;
            match value {
                Value::Array(_) | Value::Object(_) => {
                    options.push(self.parse_container_constant(keyword, value, depth.enter_constant()?)?);
                }
                Value::Number(number) => match Numeric::from_exact(number) {
                    Some(number) => scalars.push(number.to_value()),
                    None => {
                        self.unsupported.report(keyword, "a number beyond 64 bits cannot be represented exactly")?;
                        options.push(self.add_subschema(Subschema::with_types(types::get_type(value)))?);
                    }
                },
                _ => scalars.push(value.clone()),
            }
        }
        if !scalars.is_empty() {
            options.push(self.add_subschema(Subschema::with_constants(scalars))?);
        }
        Ok(if let [id] = options[..] { Part::All(id) } else { Part::AnyOf(options) })
    }

    fn parse_container_constant(&mut self, keyword: &str, value: &Value, depth: Depth) -> Result<SchemaId, String> {
        let mut container = Box::new(Subschema::with_types(types::get_type(value)));
        for item in value.as_array().into_iter().flatten() {
            let part = self.parse_constants(keyword, std::slice::from_ref(item), depth)?;
            container.prefix_items.push(self.add_parts(vec![part])?);
        }
        for (name, member) in value.as_object().into_iter().flatten() {
            self.count_literal(name.len())?;
            let part = self.parse_constants(keyword, std::slice::from_ref(member), depth)?;
            container.insert_property(name, self.add_parts(vec![part])?);
            container.required.push(name.clone());
        }
        container.item_count.min = container.prefix_items.len();
        (container.items, container.additional_properties) = (NEVER, NEVER);
        self.add_subschema(*container)
    }

    fn parse_reference(&mut self, reference: &Value, depth: Depth) -> Result<SchemaId, String> {
        let resource = self.resources.get(&std::ptr::from_ref(reference)).copied();
        let reference = reference.as_str().ok_or_else(|| format_type_error("$ref", "a string"))?;
        let Some(fragment) = reference.strip_prefix('#') else {
            let reason = format!("{reference:.100} does not start with `#`, and no other document is fetched");
            return self.unsupported.report("$ref", &reason).map(|()| ANY);
        };
        self.budget.charge_steps(reference.len() / 8)?;
        let pointer = percent_decode_str(fragment).decode_utf8_lossy();
        // Some generators write an `$id` on every definition and still mean the root.
        let mut bases = resource.into_iter().chain([self.root]);
        let target = bases.find_map(|base| base.pointer(&pointer).or_else(|| base.pointer(fragment)));
        let target = target.ok_or_else(|| format!("the `$ref` {reference:.100} points at nothing in the schema"))?;
        if let Some(&id) = self.references.get(&std::ptr::from_ref(target)) {
            return Ok(id);
        }
        let id = self.add_parts(Vec::new())?;
        self.references.insert(target, id);
        let target_id = self.parse(target, Depth { as_written: 0, ..depth })?;
        self.subschemas[id].parts = vec![Part::All(target_id)];
        Ok(id)
    }
}

/// Serializers write null for a keyword that is not set, and draft 3 had `required` as a flag.
fn is_placeholder(keyword: &str, value: &Value) -> bool {
    value.is_null() && keyword != "const" || keyword == "required" && value.is_boolean()
}

/// The names of a pattern such as `^(user_id)$`, which protobuf generators write for each field's second spelling.
fn parse_literal_names(source: &str) -> Option<Vec<&str>> {
    let body = source.strip_prefix('^')?.strip_suffix('$')?;
    let group = body.strip_prefix('(').and_then(|group| group.strip_suffix(')'));
    let names: Vec<_> = group.map_or(vec![body], |group| group.split('|').collect());
    let is_literal = |character: char| character.is_alphanumeric() || "_-".contains(character);
    names.iter().all(|name| name.chars().all(is_literal)).then_some(names)
}

fn format_type_error(keyword: &str, expected: &str) -> String {
    format!("`{keyword}` must be {expected}")
}

fn get_list<'a>(keyword: &str, value: &'a Value) -> Result<&'a [Value], String> {
    value.as_array().map(Vec::as_slice).ok_or_else(|| format_type_error(keyword, "a list"))
}

fn get_entries<'a>(keyword: &str, value: &'a Value) -> Result<&'a Map<String, Value>, String> {
    let entries = value.as_object().ok_or_else(|| format_type_error(keyword, "an object"))?;
    check_entry_count(keyword, entries.len(), MAX_PROPERTIES).map(|()| entries)
}

fn check_entry_count(keyword: &str, count: usize, limit: usize) -> Result<(), String> {
    if count > limit { Err(format!("`{keyword}` has {count} entries, and the limit is {limit}")) } else { Ok(()) }
}
