//! Refuses references that only lead to each other. llguidance compiles them, and fails once an answer gets there.

use anyhow::{Result, bail};
use serde_json::Value;
use std::collections::BTreeMap;

/// Each `$ref` that is not yet known to lead to a value, with the schema that it points to.
type Unresolved<'a> = BTreeMap<&'a str, &'a Value>;

pub fn check(root: &Value) -> Result<()> {
    let mut unresolved = Unresolved::new();
    collect(root, root, &mut unresolved);
    while let Some(&first) = unresolved.keys().next() {
        let resolved = unresolved.iter().filter(|(_, target)| leads_to_value(target, &unresolved));
        let resolved = Vec::from_iter(resolved.map(|(&reference, _)| reference));
        if resolved.is_empty() {
            bail!("`$ref` {first:?} leads only to a cycle of references; give the cycle a way out, such as a branch of `anyOf`");
        }
        unresolved.retain(|reference, _| resolved.binary_search(reference).is_err());
    }
    Ok(())
}

fn collect<'a>(value: &'a Value, root: &'a Value, found: &mut Unresolved<'a>) {
    found.extend(value["$ref"].as_str().and_then(|reference| Some((reference, root.pointer(reference.strip_prefix('#')?)?))));
    let members = value.as_object().into_iter().flat_map(|members| members.values());
    members.chain(value.as_array().into_iter().flatten()).for_each(|inner| collect(inner, root, found));
}

fn leads_to_value(schema: &Value, unresolved: &Unresolved) -> bool {
    let branches = |keyword: &str| schema[keyword].as_array().map_or(&[][..], Vec::as_slice);
    let leads = |branch| leads_to_value(branch, unresolved);
    schema["$ref"].as_str().is_none_or(|reference| !unresolved.contains_key(reference))
        && branches("allOf").iter().all(leads)
        && ["anyOf", "oneOf"].map(branches).iter().all(|choices| choices.is_empty() || choices.iter().any(leads))
}
