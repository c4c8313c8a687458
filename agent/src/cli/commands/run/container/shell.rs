//! Splits a shell script into its commands, without running or expanding anything.

use std::iter::Peekable;
use std::str::Chars;

use crate::caller::container::options::is_among;

/// These words stand before a command's own program.
const KEYWORDS: &str = "! { if then elif else while until do command";
/// No real script nests this deeply, and the limit keeps the stack from overflowing.
const MAX_DEPTH: usize = 64;

/// The words of each command, without their quotes. The commands of a `$(…)` are listed too, and
/// the `$(…)` itself leaves no word.
pub fn commands(script: &str) -> Vec<Vec<String>> {
    let script = script.replace("\r\n", "\n");
    let mut reader = Reader {
        rest: script.chars().peekable(),
        commands: Vec::new(),
        depth: 0,
    };
    reader.read_until(None);
    reader.commands
}

struct Reader<'a> {
    rest: Peekable<Chars<'a>>,
    commands: Vec<Vec<String>>,
    depth: usize,
}

/// The command that is being read.
#[derive(Default)]
struct PendingCommand {
    words: Vec<String>,
    /// The word that is being read. `None` between words.
    word: Option<String>,
    /// What that word will be once it is complete.
    role: Role,
    /// The words that end the here-documents which start on the next line.
    document_ends: Vec<String>,
}

#[derive(Default)]
enum Role {
    #[default]
    Argument,
    RedirectedFile,
    DocumentEnd,
}

impl PendingCommand {
    /// The word that is being read. A new one is begun if need be.
    fn open_word(&mut self) -> &mut String {
        self.word.get_or_insert_default()
    }

    fn is_in_assignment(&self) -> bool {
        self.word.as_ref().is_some_and(|word| word.ends_with('='))
    }

    fn end_word(&mut self) {
        let Some(word) = self.word.take() else { return };
        match std::mem::take(&mut self.role) {
            Role::Argument => {
                let is_keyword = self.words.is_empty() && is_among(&word, KEYWORDS);
                if !is_keyword {
                    self.words.push(word);
                }
            }
            Role::RedirectedFile => {}
            Role::DocumentEnd => self.document_ends.push(word),
        }
    }
}

impl Reader<'_> {
    /// Reads commands up to and including the `closer`, or else to the end of the script.
    fn read_until(&mut self, closer: Option<char>) {
        if self.depth == MAX_DEPTH {
            return;
        }
        self.depth += 1;

        let mut pending = PendingCommand::default();
        while let Some(c) = self.rest.next()
            && Some(c) != closer
        {
            self.read_unquoted(c, &mut pending);
        }
        self.end_command(&mut pending);

        self.depth -= 1;
    }

    /// Reads whatever `c` begins outside quotes.
    fn read_unquoted(&mut self, c: char, pending: &mut PendingCommand) {
        match c {
            ' ' | '\t' => pending.end_word(),
            '\n' => self.end_line(pending),
            ';' | '&' | '|' | ')' => self.end_command(pending),
            '(' if pending.is_in_assignment() => self.read_array(),
            '(' => {
                self.end_command(pending);
                self.read_parentheses();
            }
            '#' if pending.word.is_none() => self.skip_comment(),
            '<' | '>' => self.read_redirection(c, pending),
            '\'' => pending.open_word().push_str(&self.take_until('\'')),
            '"' => self.read_double_quoted(pending.open_word()),
            '\\' => {
                if let Some(escaped) = self.read_escaped() {
                    pending.open_word().push(escaped);
                }
            }
            '`' => self.read_until(Some('`')),
            '$' if self.skip_if_next('(') => self.read_parentheses(),
            _ => pending.open_word().push(c),
        }
    }

    fn read_double_quoted(&mut self, word: &mut String) {
        while let Some(c) = self.rest.next() {
            match c {
                '"' => return,
                '\\' => {
                    if let Some(escaped) = self.read_escaped() {
                        word.push(escaped);
                    }
                }
                '`' => self.read_until(Some('`')),
                '$' if self.skip_if_next('(') => self.read_parentheses(),
                _ => word.push(c),
            }
        }
    }

    /// The character behind a backslash. A backslash before a newline only continues the line.
    fn read_escaped(&mut self) -> Option<char> {
        self.rest.next().filter(|&c| c != '\n')
    }

    fn end_command(&mut self, pending: &mut PendingCommand) {
        pending.end_word();
        if !pending.words.is_empty() {
            self.commands.push(std::mem::take(&mut pending.words));
        }
    }

    fn end_line(&mut self, pending: &mut PendingCommand) {
        self.end_command(pending);
        for end in pending.document_ends.drain(..) {
            self.skip_document(&end);
        }
    }

    /// Reads what follows an opening parenthesis.
    fn read_parentheses(&mut self) {
        // The arithmetic between double parentheses is skipped, because a `<<` there starts no
        // here-document.
        if self.skip_if_next('(') {
            self.take_until(')');
        }
        self.read_until(Some(')'));
    }

    /// An array may hold a command, so its elements are listed as the arguments of a program called
    /// `(`.
    fn read_array(&mut self) {
        let first_inner = self.commands.len();
        self.read_until(Some(')'));

        let mut words = vec!["(".to_owned()];
        for command in self.commands.split_off(first_inner) {
            // The array may be filled by a substitution, as with `devagent export`.
            if command[0].ends_with("devagent") {
                self.commands.push(command);
            } else {
                words.extend(command);
            }
        }
        self.commands.push(words);
    }

    fn read_redirection(&mut self, first: char, pending: &mut PendingCommand) {
        // A number before the operator is a descriptor, and not an argument.
        pending
            .word
            .take_if(|word| word.chars().all(|c| c.is_ascii_digit()));
        pending.end_word();

        let mut operator = String::from(first);
        while let Some(c) = self.rest.next_if(|&c| "<>&|-".contains(c)) {
            operator.push(c);
        }

        let closes_descriptor = operator == ">&-" || operator == "<&-";
        let is_process_substitution = self.rest.peek() == Some(&'(');
        pending.role = if operator == "<<" || operator == "<<-" {
            Role::DocumentEnd
        } else if closes_descriptor || is_process_substitution {
            Role::Argument
        } else {
            Role::RedirectedFile
        };
    }

    /// Skips to the end of the line, and leaves the newline to be read.
    fn skip_comment(&mut self) {
        while self.rest.next_if(|&c| c != '\n').is_some() {}
    }

    /// Skips the lines of a here-document, and the line that ends it.
    fn skip_document(&mut self, end: &str) {
        while self.rest.peek().is_some() {
            let line = self.take_until('\n');
            if line.trim_start_matches('\t') == end {
                return;
            }
        }
    }

    /// Skips the next character if it is this one, and returns whether it was.
    fn skip_if_next(&mut self, expected: char) -> bool {
        self.rest.next_if_eq(&expected).is_some()
    }

    /// The text before the next `end`, which is skipped.
    fn take_until(&mut self, end: char) -> String {
        self.rest.by_ref().take_while(|&c| c != end).collect()
    }
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;
    use proptest::prelude::*;

    use super::*;
    use crate::base::testing::seeded;

    fn split(script: &str) -> String {
        commands(script)
            .iter()
            .map(|words| words.join(","))
            .join(" | ")
    }

    #[test]
    fn every_command_is_found() {
        assert_eq!(
            split("cd a && if b; then 2>&1 c \\\r\n d >log; fi"),
            "cd,a | b | c,d | fi"
        );
        assert_eq!(
            split("id=$(a \"$(b)\" `c`); (d) | e <(f)"),
            "b | c | a, | id= | d | e | f"
        );
        assert_eq!(split("echo $((1 << 2))\na"), "echo | a");
    }

    #[test]
    fn text_is_no_command() {
        assert_eq!(
            split("echo 'a; b' \"c && d\" e\\;f # g; h"),
            "echo,a; b,c && d,e;f"
        );
        assert_eq!(
            split("cat <<-'END' >a\nit's b\n\tEND\nlist=(c d)\ne"),
            "cat | (,c,d | list= | e"
        );
    }

    #[test]
    fn any_text_can_be_read() {
        assert!(commands(&"$(".repeat(100_000)).is_empty());
        proptest!(seeded(), |(script in "[a é$()`'\"\\\\<>&#=\n-]{0,30}")| {
            prop_assert!(commands(&script).iter().all(|words| !words.is_empty()));
        });
    }
}
