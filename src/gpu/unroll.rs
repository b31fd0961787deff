//! Writes out the loops that a shader marks with `/* unroll */`.
//!
//! An array that is indexed at run time lives in memory, not in registers. WGSL has no unroll hint, and a constant bound
//! does not make a driver unroll: on an H100 that cost the matrix units 95% of their speed.

use naga::{Expression, Literal};
use std::collections::{BTreeSet, HashMap};

const MARK: &str = "/* unroll */ for (var ";

/// A marked loop, which has the form `for (var counter = 0u; counter < bound; counter++) {body}`.
struct Loop<'a> {
    counter: &'a str,
    /// An expression of module-scope constants.
    bound: &'a str,
    body: &'a str,
    /// The text after the loop.
    rest: &'a str,
}

impl<'a> Loop<'a> {
    /// `text` starts just after the mark.
    fn parse(text: &'a str) -> Option<Self> {
        let (counter, text) = text.split_once(" = 0u; ")?;
        let (bound, text) = text.strip_prefix(counter)?.strip_prefix(" < ")?.split_once("; ")?;
        let text = text.strip_prefix(counter)?.strip_prefix("++) {")?;
        let mut depth = 1;
        let end = text.bytes().position(|byte| {
            depth += i32::from(byte == b'{') - i32::from(byte == b'}');
            depth == 0
        })?;
        let body = &text[..end];
        // Once the loop is gone, these would act on the loop around it.
        (!body.contains("break;") && !body.contains("continue;")).then_some(Self { counter, bound, body, rest: &text[end + 1..] })
    }

    fn expect(text: &'a str) -> Self {
        Self::parse(text).unwrap_or_else(|| panic!("cannot unroll `for (var {}`", text.lines().next().unwrap_or_default()))
    }
}

/// Each copy of a loop's body gets the counter as a `const`.
pub fn unroll(source: &str) -> String {
    let bounds = BTreeSet::from_iter(source.match_indices(MARK).map(|(at, _)| Loop::expect(&source[at + MARK.len()..]).bound));
    expand(source, &evaluate(source, &bounds))
}

fn expand(mut text: &str, counts: &HashMap<&str, u32>) -> String {
    let mut expanded = String::new();
    while let Some((before, marked)) = text.split_once(MARK) {
        let Loop { counter, bound, body, rest } = Loop::expect(marked);
        let body = expand(body, counts);
        expanded.push_str(before);
        expanded.extend((0..counts[bound]).map(|index| format!("{{ const {counter} = {index}u; {body}}}\n")));
        text = rest;
    }
    expanded + text
}

/// Has naga work out each bound, in a module that holds only the shader's constants.
fn evaluate<'a>(source: &str, bounds: &BTreeSet<&'a str>) -> HashMap<&'a str, u32> {
    if bounds.is_empty() {
        return HashMap::new();
    }
    let constants = source.lines().filter(|line| line.starts_with("enable ") || line.starts_with("const ")).map(str::to_owned);
    let probes = bounds.iter().enumerate().map(|(index, bound)| format!("const bound_{index}: u32 = {bound};"));
    let text = Vec::from_iter(constants.chain(probes)).join("\n");
    let module = naga::front::wgsl::parse_str(&text).unwrap_or_else(|error| panic!("{}", error.emit_to_string(&text)));
    let count = |index: usize| {
        let (_, probe) = module.constants.iter().find(|(_, constant)| constant.name == Some(format!("bound_{index}")))?;
        match module.global_expressions[probe.init] {
            Expression::Literal(Literal::U32(count)) => Some(count),
            _ => None,
        }
    };
    bounds.iter().enumerate().map(|(index, &bound)| (bound, count(index).expect("naga folds every constant"))).collect()
}

#[cfg(test)]
mod tests {
    use super::unroll;

    #[test]
    fn nested_loops_are_written_out_and_unmarked_ones_stay() {
        let source = "const N = 5u;\nconst M = N / 2u;\n\
            /* unroll */ for (var i = 0u; i < min(M, 9u); i++) {/* unroll */ for (var j = 0u; j < 1u; j++) {if a {b}}}\
            /* unroll */ for (var i = 0u; i < N - N; i++) {never}for (var k = 0u; k < N; k++) {c}";
        let copy = |i| format!("{{ const i = {i}u; {{ const j = 0u; if a {{b}}}}\n}}\n");
        assert_eq!(
            unroll(source),
            format!("const N = 5u;\nconst M = N / 2u;\n{}{}for (var k = 0u; k < N; k++) {{c}}", copy(0), copy(1))
        );
    }

    #[test]
    #[should_panic = "cannot unroll"]
    fn a_loop_that_skips_a_turn_is_refused() {
        unroll("/* unroll */ for (var i = 0u; i < 2u; i++) { if i == 0u { continue; } }");
    }
}
