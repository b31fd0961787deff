//! Writes out the loops that a shader marks with `/* unroll */`.
//!
//! An array that is indexed at run time lives in memory, not in registers. WGSL has no unroll hint, and a constant bound
//! does not make a driver unroll: on an H100 that cost the matrix units 95% of their speed.

use naga::{Expression, Literal, Module};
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

/// A shader with marked loops.
pub struct Loops<'a> {
    source: &'a str,
    bounds: BTreeSet<&'a str>,
}

impl<'a> Loops<'a> {
    pub fn find(source: &'a str) -> Self {
        Self {
            source,
            bounds: source.match_indices(MARK).map(|(at, _)| Loop::expect(&source[at + MARK.len()..]).bound).collect(),
        }
    }

    /// A constant for each bound. Added to the shader, they have naga work the bounds out.
    pub fn bounds(&self) -> String {
        self.bounds.iter().enumerate().map(|(index, bound)| format!("const bound_{index}: u32 = {bound};\n")).collect()
    }

    /// Each copy of a loop's body gets the counter as a `const`. `module` is the shader with [`Self::bounds`].
    pub fn unroll(&self, module: &Module) -> String {
        let count = |index: usize| {
            let (_, bound) = module.constants.iter().find(|(_, constant)| constant.name == Some(format!("bound_{index}")))?;
            if let Expression::Literal(Literal::U32(count)) = module.global_expressions[bound.init] { Some(count) } else { None }
        };
        let counts =
            self.bounds.iter().enumerate().map(|(index, &bound)| (bound, count(index).expect("naga folds every constant")));
        expand(self.source, &counts.collect())
    }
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

#[cfg(test)]
mod tests {
    use crate::gpu::shader::{Part, Shader};

    fn unroll(source: &'static str) -> String {
        Shader { parts: vec![Part { name: "test", source }], ..Shader::default() }.source().split_whitespace().collect()
    }

    #[test]
    fn nested_loops_are_written_out_and_unmarked_ones_stay() {
        let unrolled = unroll(
            "const N = 5u; fn f() {
                /* unroll */ for (var i = 0u; i < min(N / 2u, 9u); i++) {
                    /* unroll */ for (var j = 0u; j < 1u; j++) { if i > j { _ = i; } }
                }
                /* unroll */ for (var i = 0u; i < N - N; i++) { _ = i; }
                for (var k = 0u; k < N; k++) {}
            }",
        );
        let copy = |i| format!("{{consti={i}u;{{constj=0u;ifi>j{{_=i;}}}}}}");
        assert_eq!(unrolled, format!("constN=5u;fnf(){{{}{}for(vark=0u;k<N;k++){{}}}}", copy(0), copy(1)));
    }

    #[test]
    #[should_panic = "cannot unroll"]
    fn a_loop_that_skips_a_turn_is_refused() {
        unroll("fn f() { /* unroll */ for (var i = 0u; i < 2u; i++) { if i == 0u { continue; } } }");
    }
}
