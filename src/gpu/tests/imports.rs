//! Each part's `#import` lines name just what it takes from the other parts, in every kernel that it is assembled into.

use super::translation::shaders;
use crate::gpu::shader::{PARTS, Part};
use std::collections::{BTreeMap, BTreeSet};

fn is_word(character: char) -> bool {
    character.is_alphanumeric() || character == '_'
}

/// The part's items at module scope, each with the lines of its body and without comments.
fn items(part: Part) -> Vec<String> {
    let mut items: Vec<String> = Vec::new();
    for line in part.source.lines().filter(|line| !line.starts_with('#')).filter_map(|line| line.split("//").next()) {
        match items.last_mut() {
            Some(item) if !line.starts_with(|first| is_word(first) || first == '@') => *item += line,
            _ => items.push(line.to_owned()),
        }
    }
    items
}

/// The names that an item declares, its own first, and the names that it uses.
fn names(item: &str) -> (Vec<&str>, Vec<&str>) {
    let (mut declared, mut used, mut is_next) = (Vec::new(), Vec::new(), false);
    for word in item.split(|character| !is_word(character)).filter(|word| !word.is_empty()) {
        let start = word.as_ptr().addr() - item.as_ptr().addr();
        let (before, after) = (&item[..start], &item[start + word.len()..]);
        if is_next || after.starts_with(':') {
            declared.push(word);
        } else if !before.ends_with(['.', '@']) {
            used.push(word);
        }
        is_next = ["fn", "struct", "alias", "const", "let", "var"].contains(&word) && after.starts_with(' ');
    }
    (declared, used)
}

fn exports(part: Part) -> BTreeSet<String> {
    items(part).iter().filter_map(|item| names(item).0.first().map(|&name| name.to_owned())).collect()
}

fn free_names(part: Part) -> BTreeSet<String> {
    let (items, own) = (items(part), exports(part));
    let free = items
        .iter()
        .map(|item| names(item))
        .flat_map(|(declared, used)| used.into_iter().filter(move |name| !declared.contains(name)));
    free.filter(|name| !own.contains(*name)).map(str::to_owned).collect()
}

fn folder(part: &str) -> Option<&str> {
    part.split('/').next()
}

/// One part by its name, or several by the start that their names share in each folder.
fn pattern(sources: &BTreeSet<&'static str>) -> String {
    let sources = Vec::from_iter(sources.iter().copied());
    let folders = sources.chunk_by(|a, b| folder(a) == folder(b)).map(|names| match names {
        [first, .., last] => {
            let shared = first.bytes().zip(last.bytes()).take_while(|(a, b)| a == b).count();
            format!("{}*", &first[..=first[..shared].rfind(['/', '_']).unwrap()])
        }
        _ => names[0].to_owned(),
    });
    Vec::from_iter(folders).join(" | ")
}

#[test]
fn every_part_is_assembled_and_imports_what_it_uses() {
    let names = BTreeMap::from_iter(PARTS.iter().map(|&part| (part.name, (exports(part), free_names(part)))));
    // For each part and each name that it uses, the parts that declare that name in a folder that it has come from.
    let mut sources = BTreeMap::<_, BTreeMap<&str, BTreeSet<_>>>::new();
    for parts in shaders().iter().map(|shader| shader.all_parts()) {
        for (part, other) in parts.iter().flat_map(|part| parts.iter().map(move |other| (part.name, other.name))) {
            let found = sources.entry(part).or_default();
            for name in names[part].1.intersection(&names[other].0) {
                let alike =
                    names.iter().filter(|(source, (exports, _))| folder(source) == folder(other) && exports.contains(name));
                found.entry(name).or_default().extend(alike.map(|(&source, _)| source));
            }
        }
    }
    let mut wrong = String::new();
    for part in PARTS {
        let mut imports = BTreeMap::<_, Vec<_>>::new();
        let Some(used) = sources.get(part.name) else {
            wrong += &format!("{} is never assembled\n", part.name);
            continue;
        };
        used.iter().for_each(|(&name, sources)| imports.entry(pattern(sources)).or_default().push(name));
        let expected = Vec::from_iter(imports.iter().map(|(pattern, names)| format!("#import {pattern}: {}", names.join(", "))));
        if !part.source.lines().filter(|line| line.starts_with("#import")).eq(&expected) {
            wrong += &format!("shaders/{}.wgsl needs:\n{}\n", part.name, expected.join("\n"));
        }
    }
    assert!(wrong.is_empty(), "\n{wrong}");
}
