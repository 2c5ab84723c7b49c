//! Finds the name and the arguments in a call that is one object.

use super::types::Schema;
use super::{Reader, literal};
use crate::chat::markup::is_word_char;
use crate::json::{Value, object};

const NAME_KEYS: [&str; 4] = ["name", "tool_name", "tool", "function"];
pub const ARGUMENT_KEYS: [&str; 5] = ["arguments", "args", "parameters", "params", "input"];

impl Reader {
    /// The name and the arguments in an object that is a whole call.
    pub(super) fn unpack(&self, call: &Value) -> Option<(String, Value)> {
        let call = call.get("function").filter(|inner| inner.as_object().is_some()).unwrap_or(call);
        if let [(name, arguments @ Value::Object(_))] = call.members() {
            return Some((self.resolve(name)?.into(), arguments.clone()));
        }
        // The family's own keys are the last two in its pattern.
        let (before, between) = self.head.rsplit_once("{name}").unwrap_or_default();
        let own_key = |text| str::rsplit(text, |c| !is_word_char(c)).find(|word| !word.is_empty());
        let name_key = own_key(before)
            .into_iter()
            .chain(NAME_KEYS)
            .find(|key| call[*key].as_str().is_some())?;
        let name = call[name_key].as_str()?.trim();
        let name = self.resolve(name).or(Some(name)
            .filter(|name| !name.is_empty() && !name.contains(['<', '>', '{', '"', '\n'])))?;
        let schema = self.schema(name);
        let is_given = |key: &&str| *key != name_key && call.get(key).is_some();
        let mut arguments_key = own_key(between).into_iter().chain(ARGUMENT_KEYS).find(is_given);
        let is_foreign = |key: &str| ![name_key, "id", "type"].contains(&key) && !schema.has(key);
        if arguments_key.is_none()
            && let Some((key, value)) = call.members().iter().find(|(key, _)| is_foreign(key))
        {
            // Either the arguments' key is misspelt, or this is data that happens to have a name.
            value.as_object().filter(|inner| inner.iter().all(|(key, _)| schema.has(key)))?;
            arguments_key = Some(key);
        }
        let mut arguments = match arguments_key.map_or(&Value::Null, |key| &call[key]) {
            Value::Null => object! {},
            Value::String(text) if text.trim().is_empty() => object! {},
            Value::String(text) => literal::whole(text)?,
            arguments => arguments.clone(),
        };
        arguments.as_object()?;
        if call.get("description").is_some()
            && arguments.get("properties").is_some()
            && !schema.has("properties")
        {
            return None; // It is the tool's definition.
        }
        // A bracket in the wrong place leaves arguments beside the name.
        for (key, value) in call.members() {
            let is_envelope = arguments_key.is_some() && matches!(key.as_str(), "id" | "type");
            let is_own = is_envelope || key == name_key || Some(key.as_str()) == arguments_key;
            if !is_own && schema.has(key) && arguments.get(key).is_none() {
                arguments.set(key, value);
            }
        }
        Some((name.into(), arguments))
    }

    /// The one offered tool that takes these arguments.
    pub(super) fn only_taker(&self, arguments: &Value) -> Option<&str> {
        let mut takers = self.names().filter(|name| {
            let schema = self.schema(name);
            arguments.members().iter().all(|(key, _)| schema.has(key))
                && schema.required().all(|key| arguments.get(key).is_some())
        });
        takers.next().filter(|_| takers.next().is_none())
    }
}

/// Arguments that a model put in one object too many.
pub fn unwrapped(arguments: Value, schema: &Schema) -> Value {
    let is_wrapper = schema.keys().next().is_some()
        && !arguments.members().iter().any(|(key, _)| schema.has(key));
    let inner = ARGUMENT_KEYS.iter().find_map(|key| arguments.get(key));
    inner.filter(|inner| is_wrapper && inner.as_object().is_some()).cloned().unwrap_or(arguments)
}
