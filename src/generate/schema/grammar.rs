//! The grammar of a whole answer: a place for the reasoning, and then JSON that fits a schema, or tool calls.
//!
//! The reasoning itself, and any text before a call that is not required, are not in the grammar. No mask slows them.

use super::{
    arguments, keywords,
    lark::{Lark, either, json_options, literal, literals},
    limits::{self, check_size},
};
use crate::{
    generate::Request,
    text::{
        AnswerFormat,
        chat::{Start, Tool, syntax::Notation},
    },
};
use anyhow::{Context, Result, bail, ensure};
use llguidance::api::TopLevelGrammar;
use serde_json::{Value, json};

/// The most bytes in the schemas of all the tools together.
const MAX_TOOL_BYTES: usize = 4 * limits::MAX_BYTES;

/// What a request's answer is held to.
#[derive(Clone, Debug)]
pub struct Grammar {
    pub schema: Option<Value>,
    pub format: Option<AnswerFormat>,
}

impl Grammar {
    /// Takes the schema out of `request`. `None` means that the answer is free.
    pub fn take(request: &mut Request) -> Option<Self> {
        let grammar = Self { schema: request.schema.take(), format: request.answer_format.clone() };
        (grammar.schema.is_some() || !grammar.tools().is_empty()).then_some(grammar)
    }

    pub fn tools(&self) -> &[Tool] {
        self.format.as_ref().map_or(&[], |format| &format.tools)
    }

    /// Checks the sizes, and returns a text that is the same only for grammars that compile alike with one model.
    pub fn key(&self) -> Result<String> {
        let mut key = String::new();
        for Tool { name, parameters, strict } in self.tools() {
            key += &format!("{name} {strict} {}\n", check_size(parameters).with_context(|| format!("the tool `{name}`"))?);
        }
        ensure!(key.len() <= MAX_TOOL_BYTES, "the tools' schemas have {} bytes, and the limit is {MAX_TOOL_BYTES}", key.len());
        let flags =
            self.format.as_ref().map(|format| (format.start, format.reasons, format.requires_call, format.parallel_calls));
        Ok(format!("{key}{flags:?} {}", self.schema.as_ref().map(check_size).transpose()?.unwrap_or_default()))
    }

    /// Whether all that the grammar holds is JSON, apart from the marks around it.
    pub(super) fn is_json(&self) -> bool {
        self.format.as_ref().is_none_or(|format| format.tools.is_empty() || format.calls.arguments == Notation::Json)
    }

    /// The grammar with only `tools`, and without the schema.
    pub(super) fn of_tools(&self, tools: &[Tool]) -> Self {
        Self { schema: None, format: self.format.clone().map(|format| AnswerFormat { tools: tools.into(), ..format }) }
    }

    pub(super) fn write(&self) -> Result<TopLevelGrammar> {
        let mut budget = limits::MAX_MERGED_VALUES;
        let schema = self.schema.as_ref().map(|schema| prepare(schema, &mut budget)).transpose()?;
        let Some(format) = &self.format else {
            let mut schema = schema.context("it has no schema")?;
            json_options(false).apply_to(&mut schema);
            return Ok(TopLevelGrammar::from_json_schema(schema));
        };
        let is_bound = schema.is_some() || format.requires_call;
        ensure!(!is_bound || format.start != Start::InText, "a message that is continued cannot be held to a schema or a call");

        let (mut lark, reasoning, mut answers) = (Lark::default(), format.reasoning, Vec::new());
        if let Some(schema) = schema.filter(|_| !format.requires_call) {
            answers.push(format!("{} {}", literal(reasoning.text_headers.first().unwrap_or(&"")), lark.json(schema, false)?));
        }
        if !format.tools.is_empty() {
            answers.push(calls(&mut lark, format, &mut budget)?);
        }
        let mut start = either(answers);
        if is_bound && format.reasons {
            let [open, close, next] = [reasoning.open, reasoning.close, reasoning.next_part].map(|mark| literal(mark.trim()));
            start = format!("{}? {start}", lark.terminal(&format!(r"{open} /[ \n]{{0,2}}/ {close} /[ \n]{{0,2}}/ {next}"))?);
        }
        Ok(TopLevelGrammar::from_lark(lark.finish(&start)?))
    }
}

/// Checks a schema, takes its cost from `budget`, and restates what the compiler would get wrong.
fn prepare(schema: &Value, budget: &mut usize) -> Result<Value> {
    let (text, mut schema) = (check_size(schema)?, schema.clone());
    let cost = limits::check_growth(&schema, &text)?;
    *budget = budget.checked_sub(cost).context("the schemas are too large together")?;
    keywords::prepare(&mut schema, &text)?;
    match schema {
        Value::Object(ref keywords) if keywords.contains_key("x-guidance") => bail!("`x-guidance` is not supported"),
        Value::Object(_) => Ok(schema),
        Value::Bool(true) => Ok(json!({})),
        _ => bail!("it must be a JSON object"),
    }
}

fn calls(lark: &mut Lark, format: &AnswerFormat, budget: &mut usize) -> Result<String> {
    let (syntax, mut functions) = (format.calls, Vec::new());
    for tool in format.tools.iter() {
        let tool = Tool { parameters: prepare(&tool.parameters, budget)?, name: tool.name.clone(), strict: tool.strict };
        let name = lark.terminal(&format!("{} {}", literal(&tool.name), literals(syntax.after_name)))?;
        functions.push(format!("{name} {}", arguments::write(lark, &tool, syntax.arguments)?));
    }
    let call = lark.rule(format!("{} {}", either(functions), literal(syntax.close)))?;
    // A brace is a lexeme of its own, since it may also start the JSON of a schema.
    let open = |open: &&str| match [*open, syntax.before_name].concat() {
        open if open.starts_with('{') => format!("{} {}", literal("{"), literal(&open[1..])),
        open => literal(&open),
    };
    let mut calls = format!("{} {call}", either(syntax.open.iter().chain(syntax.open_at_start).map(open)));
    if let Some(between) = syntax.between.filter(|_| format.parallel_calls) {
        let next = lark.terminal(&format!(r"/\n{{0,2}}/ {}", literal(&[between.trim_start(), syntax.before_name].concat())))?;
        calls += &format!(" ({next} {call})*");
    }
    Ok(format!("{calls} {}", literal(syntax.end)))
}
