//! A number of an earlier tool call, which a template prints with the digits that the model wrote.

use std::fmt;
use std::sync::Arc;

use metainfer_util::exact_number;
use minijinja::Value;
use minijinja::value::{Object, ObjectRepr};

#[derive(Debug)]
pub(super) struct ExactNumber(String);

impl ExactNumber {
    /// The template's value for `text`, if that carries a marked number.
    pub fn from_marked(text: &str) -> Option<Value> {
        exact_number::get_digits(text).map(|digits| Value::from_object(Self(digits.to_owned())))
    }
}

impl Object for ExactNumber {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn is_true(self: &Arc<Self>) -> bool {
        self.0.parse() != Ok(0.0_f64)
    }

    fn render(self: &Arc<Self>, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

pub(super) fn is_exact_number(value: &Value) -> bool {
    value.downcast_object_ref::<ExactNumber>().is_some()
}
