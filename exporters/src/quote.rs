//! Quotes text from a device or a user, so that it stays text in each language that it lands in.

use std::borrow::Cow;

use devagent_catalog::text;
use itertools::Itertools;
use serde::{Serialize, Serializer};
use serde_json::Value;
use serde_saphyr::DoubleQuoted;

/// One word for a POSIX shell. Plain words stay bare, so that `$(…)` without `eval` works too.
pub fn shell(word: &str) -> Cow<'_, str> {
    let is_plain = word
        .bytes()
        .all(|byte| byte.is_ascii_alphanumeric() || b"_-+=/:.,@%".contains(&byte));
    if is_plain && !word.is_empty() {
        return word.into();
    }
    format!("'{}'", word.replace('\'', r"'\''")).into()
}

/// Several words for a POSIX shell, as one line.
pub(crate) fn shell_line(words: &[String]) -> String {
    words.iter().map(|word| shell(word)).join(" ") + "\n"
}

/// A double-quoted string in ASCII, which Python and TOML read alike.
pub(crate) fn string(text: &str) -> String {
    let mut quoted = String::from('"');
    for c in text.chars() {
        match c {
            '"' | '\\' => quoted.extend(['\\', c]),
            ' '..='~' => quoted.push(c),
            _ => quoted += &format!("\\U{:08x}", u32::from(c)),
        }
    }
    quoted.push('"');
    quoted
}

/// Block YAML for a JSON object. Every string value is in double quotes and on one line, so none
/// can turn into a number or a boolean. A key is quoted if YAML 1.1 or 1.2 could misread it.
pub(crate) fn yaml(value: &Value) -> String {
    let options = serde_saphyr::ser_options! { compact_list_indent: false };
    // This cannot fail, since YAML can hold every JSON value.
    serde_saphyr::to_string_with_options(&QuotedStrings(value), options).unwrap_or_default()
}

/// Asks for double quotes around each string of a value. The serializer's own `quote_all` option
/// would use single quotes.
struct QuotedStrings<'a>(&'a Value);

impl Serialize for QuotedStrings<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            Value::String(text) => DoubleQuoted(text).serialize(serializer),
            Value::Array(items) => serializer.collect_seq(items.iter().map(Self)),
            Value::Object(members) => {
                serializer.collect_map(members.iter().map(|(key, value)| (key, Self(value))))
            }
            scalar => scalar.serialize(serializer),
        }
    }
}

/// A Kubernetes label value: at most 63 letters, digits and `-_.`, with a letter or digit at each
/// end.
pub(crate) fn label(text: &str) -> String {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && !"_.".contains(c));
    let mut label = words.filter(|word| !word.is_empty()).join("-");
    label.truncate(63);
    label
        .trim_matches(|c: char| !c.is_ascii_alphanumeric())
        .to_owned()
}

/// The word by which people know a model: `h100` for `NVIDIA H100 80GB HBM3`, `hl205` for `HL-205`.
/// It starts with a letter.
pub(crate) fn short_model(model: &str) -> Option<String> {
    let words = text::words(model).collect_vec();
    if words.is_empty() {
        return None;
    }

    let first_with_digit = words
        .iter()
        .position(|word| word.contains(|c: char| c.is_ascii_digit()));
    let mut short = match first_with_digit {
        Some(at) if words[at].starts_with(|c: char| c.is_ascii_alphabetic()) => words[at].clone(),
        Some(0) => format!("x{}", words[0]),
        Some(at) => words[at - 1..=at].concat(),
        None => words.join("_"),
    };
    short.truncate(48);
    Some(short)
}

/// Drops the members of an object that are null, an empty array or an empty object.
pub(crate) fn without_empty(mut value: Value) -> Value {
    if let Some(members) = value.as_object_mut() {
        members.retain(|_, member| !is_empty(member));
    }
    value
}

fn is_empty(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Array(items) => items.is_empty(),
        Value::Object(members) => members.is_empty(),
        _ => false,
    }
}

/// Indented JSON, with a newline at its end.
pub(crate) fn pretty(value: &impl Serialize) -> String {
    serde_json::to_string_pretty(value).unwrap_or_default() + "\n"
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use serde_json::json;

    use super::*;

    #[test]
    fn yaml_keeps_every_string_a_string() {
        let look_like_other_types = [
            "yes",
            "no",
            "on",
            "off",
            "y",
            "N",
            "true",
            "null",
            "~",
            "7",
            "1e3",
            "0o7",
            "0x1f",
            "1_000",
            ".inf",
            "12:30",
            "2026-01-01",
            "<<",
            "=",
            "",
        ];
        let look_like_syntax = ["a: b", "a #b", "- a", "*a", "{a}", " a ", "---"];
        let mut cases = Vec::new();
        for text in look_like_other_types.into_iter().chain(look_like_syntax) {
            cases.push((text, format!("\"{text}\"")));
        }
        cases.push(("a\nb\r\n", r#""a\nb\r\n""#.to_owned()));
        cases.push((
            "\0\t\u{1b}\u{7f}\u{85}\u{2028}",
            r#""\0\t\e\x7F\N\L""#.to_owned(),
        ));
        cases.push(("\"a\\", r#""\"a\\""#.to_owned()));

        for (text, quoted) in cases {
            let value = json!({text: text});
            let written = yaml(&value);
            assert_eq!(written, format!("{quoted}: {quoted}\n"));
            assert_eq!(serde_saphyr::from_str::<Value>(&written).unwrap(), value);
        }
    }

    #[test]
    fn yaml_is_in_block_style_and_folds_no_line() {
        let long = "word ".repeat(40);
        let value = json!({"a": {"b.io/c": ["d", {"e": false, "f": long}], "g": {}}});
        let expected = format!(
            r#"a:
  b.io/c:
    - "d"
    - e: false
      f: "{long}"
  g: {{}}
"#
        );
        assert_eq!(yaml(&value), expected);
    }

    #[test]
    fn models_get_the_names_that_people_use() {
        for (model, short) in [
            ("NVIDIA H100 80GB HBM3", "h100"),
            ("Tesla V100-SXM2-16GB", "v100"),
            ("NVIDIA GeForce RTX 4090", "rtx4090"),
            ("HL-225H", "hl225h"),
            ("HL205", "hl205"),
            ("AMD Instinct MI300X OAM", "mi300x"),
            ("Inferentia", "inferentia"),
            ("910B", "x910b"),
        ] {
            assert_eq!(short_model(model).unwrap(), short);
        }
        assert_eq!(short_model("\"[]\n"), None);
    }

    #[test]
    fn labels_are_valid() {
        assert_eq!(label("_NVIDIA H100 [80GB]\n."), "NVIDIA-H100-80GB");
        assert_eq!(label(&"ab ".repeat(40)).len(), 62);
    }

    #[test]
    fn a_shell_reads_back_what_was_quoted() {
        let word = "a 'b' $(c) \"d\"\n`e` \\";
        let script = format!("printf %s {}", shell(word));
        let output = Command::new("sh").arg("-c").arg(script).output().unwrap();
        assert_eq!(output.stdout, word.as_bytes());
    }
}
