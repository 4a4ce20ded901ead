use schemars::Schema;
use serde_json::json;

/// Adds a CEL rule to a field or a type: `#[schemars(transform = rule("self > 0", "must be…"))]`.
pub(crate) fn rule(rule: impl AsRef<str>, message: impl AsRef<str>) -> impl FnMut(&mut Schema) {
    move |schema| {
        let rules = schema.ensure_object().entry("x-kubernetes-validations").or_insert(json!([]));
        if let Some(rules) = rules.as_array_mut() {
            rules.push(json!({"rule": rule.as_ref(), "message": message.as_ref()}));
        }
    }
}
