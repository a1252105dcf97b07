//! Markdown as a flat list of tokens. Neither this module nor the page generates HTML, so a note cannot inject any.

use percent_encoding::percent_decode_str;
use pulldown_cmark::{Event, HeadingLevel, Options, Parser, Tag};
use serde::Serialize;

/// Browsers fail on very deep nesting. Elements beyond this depth keep only their text.
const MAX_DEPTH: usize = 24;

#[derive(Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub(super) enum Token {
    Text(String),
    Open {
        tag: &'static str,
    },
    List {
        start: u64,
    },
    /// A link to an HTTP URL, which is followed only on a click.
    ExternalLink {
        url: String,
    },
    /// A link to a file or, with a final `/`, a directory of the repository.
    InternalLink {
        path: String,
    },
    /// Ends the last element that is open.
    Close,
}

/// Relative links are resolved against `path`, the note's own path.
pub(super) fn tokenize(text: &str, path: &str) -> Vec<Token> {
    let options = Options::ENABLE_TABLES | Options::ENABLE_STRIKETHROUGH | Options::ENABLE_TASKLISTS;
    let (mut tokens, mut open) = (Vec::new(), Vec::new());
    for event in Parser::new_ext(text, options) {
        match event {
            Event::Start(tag) => {
                if open.len() < MAX_DEPTH {
                    tokens.push(to_opening_token(&tag, open.last() == Some(&Tag::TableHead), path));
                }
                open.push(tag);
            }
            Event::End(_) => {
                if let Some(Tag::Image { dest_url, .. }) = open.pop() {
                    tokens.push(Token::Text(format!(" ({dest_url})")));
                }
                tokens.extend((open.len() < MAX_DEPTH).then_some(Token::Close));
            }
            Event::Text(text) | Event::Html(text) | Event::InlineHtml(text) => {
                tokens.push(Token::Text(text.to_string()))
            }
            Event::Code(text) => {
                tokens.extend([Token::Open { tag: "code" }, Token::Text(text.to_string()), Token::Close])
            }
            Event::SoftBreak => tokens.push(Token::Text("\n".into())),
            Event::HardBreak => tokens.extend([Token::Open { tag: "br" }, Token::Close]),
            Event::Rule => tokens.extend([Token::Open { tag: "hr" }, Token::Close]),
            Event::TaskListMarker(is_done) => tokens.push(Token::Text(if is_done { "☑ " } else { "☐ " }.into())),
            Event::InlineMath(_) | Event::DisplayMath(_) | Event::FootnoteReference(_) => {}
        }
    }
    tokens
}

pub(super) fn verbatim(text: String) -> Vec<Token> {
    vec![Token::Open { tag: "pre" }, Token::Text(text), Token::Close]
}

fn to_opening_token(tag: &Tag, in_table_head: bool, path: &str) -> Token {
    let tag = match tag {
        Tag::Link { dest_url, .. } => return resolve_link(dest_url, path).unwrap_or(Token::Open { tag: "span" }),
        Tag::List(Some(start)) => return Token::List { start: *start },
        Tag::List(None) => "ul",
        Tag::Item => "li",
        Tag::Paragraph => "p",
        // The note's title is the page's third level.
        Tag::Heading { level: HeadingLevel::H1 | HeadingLevel::H2, .. } => "h4",
        Tag::Heading { .. } => "h5",
        Tag::BlockQuote(_) => "blockquote",
        Tag::CodeBlock(_) | Tag::HtmlBlock => "pre",
        Tag::Table(_) => "table",
        Tag::TableHead | Tag::TableRow => "tr",
        Tag::TableCell if in_table_head => "th",
        Tag::TableCell => "td",
        Tag::Emphasis => "em",
        Tag::Strong => "strong",
        Tag::Strikethrough => "del",
        _ => "span",
    };
    Token::Open { tag }
}

/// `None` for any other scheme, and for a path that leaves the repository.
fn resolve_link(url: &str, from: &str) -> Option<Token> {
    let scheme = url.split_once("://").map(|(scheme, _)| scheme.to_ascii_lowercase());
    if matches!(scheme.as_deref(), Some("http" | "https")) {
        return Some(Token::ExternalLink { url: url.to_owned() });
    }
    let file = percent_decode_str(url.split(['#', '?']).next()?).decode_utf8().ok()?;
    if file.is_empty() || file.contains(':') || file.starts_with("//") {
        return None;
    }
    let mut parts: Vec<_> = if file.starts_with('/') { Vec::new() } else { from.split('/').collect() };
    parts.pop();
    for part in file.split('/') {
        match part {
            "" | "." => {}
            ".." => _ = parts.pop()?,
            name => parts.push(name),
        }
    }
    Some(Token::InternalLink { path: parts.join("/") + if file.ends_with('/') { "/" } else { "" } })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn links_only_http_urls_and_repository_paths() {
        let internal = |path: &str| Some(Token::InternalLink { path: path.into() });
        for (url, expected) in [
            ("HTTPS://example.com/a", Some(Token::ExternalLink { url: "HTTPS://example.com/a".into() })),
            ("../c/%E6%97%8B.md#top", internal("a/c/旋.md")),
            ("./d/", internal("a/b/d/")),
            ("/README.md", internal("README.md")),
            ("../../../x.md", None),
            ("javascript:alert(1)", None),
            ("javascript://%0Aalert(1)", None),
            ("java%73cript%3Aalert(1)", None),
            ("data:text/html,x", None),
            ("//example.com/a", None),
        ] {
            assert_eq!(resolve_link(url, "a/b/note.md"), expected, "{url}");
        }
    }

    #[test]
    fn html_and_images_are_text() {
        let actual = json!(tokenize("<b>粗</b> ![图](http://example.com/a.png)", "a.md"));
        let image = " (http://example.com/a.png)";
        assert_eq!(actual, json!([{"tag": "p"}, "<b>", "粗", "</b>", " ", {"tag": "span"}, "图", image, null, null]));
    }

    #[test]
    fn deep_nesting_is_flattened_and_keeps_its_text() {
        let actual = tokenize(&format!("{} 底", ">".repeat(20_000)), "a.md");
        assert_eq!((actual.len(), &actual[MAX_DEPTH]), (2 * MAX_DEPTH + 1, &Token::Text("底".into())));
    }
}
