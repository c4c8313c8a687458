//! The folders that the host's dynamic loader is told to search: `/etc/ld.so.conf`, as `ldconfig`
//! reads it.

use std::collections::HashSet;

use crate::root::Root;
use crate::text;

/// Talos keeps glibc, with its config, under a prefix of its own.
const CONFIGS: [&str; 2] = ["/etc/ld.so.conf", "/usr/local/glibc/etc/ld.so.conf"];

// These limits are far above what any distribution has, and bound the cost of an include that
// loops.
const MAX_FILES: usize = 256;
const MAX_FOLDERS: usize = 1024;
const MAX_FILE_BYTES: usize = 1 << 20;

pub(super) fn folders(root: &Root) -> Vec<String> {
    let mut reader = Reader {
        root,
        visited: HashSet::new(),
        folders: Vec::new(),
    };
    for path in CONFIGS {
        reader.read_file(path);
    }
    reader.folders
}

pub(super) fn without_comment(line: &str) -> &str {
    match line.split_once('#') {
        Some((entry, _comment)) => entry,
        None => line,
    }
}

struct Reader<'r> {
    root: &'r Root,
    visited: HashSet<String>,
    folders: Vec<String>,
}

impl Reader<'_> {
    fn read_file(&mut self, path: &str) {
        if self.visited.len() >= MAX_FILES || !self.visited.insert(path.to_owned()) {
            return;
        }
        let Ok(bytes) = self.root.at(path).head(MAX_FILE_BYTES) else {
            return;
        };

        let (parent, _name) = path.rsplit_once('/').unwrap_or_default();
        for line in text::decode(&bytes).lines() {
            self.read_line(parent, line);
        }
    }

    /// `parent` is the folder of the file that has the line.
    fn read_line(&mut self, parent: &str, line: &str) {
        let words: Vec<&str> = without_comment(line)
            .split([' ', '\t', ':', ','])
            .filter(|word| !word.is_empty())
            .collect();

        if let [keyword, patterns @ ..] = words.as_slice()
            && keyword.eq_ignore_ascii_case("include")
        {
            for pattern in patterns {
                self.include(parent, pattern);
            }
            return;
        }

        for word in words {
            if word.starts_with('/') && self.folders.len() < MAX_FOLDERS {
                self.folders.push(word.trim_end_matches('/').to_owned());
            }
        }
    }

    fn include(&mut self, parent: &str, pattern: &str) {
        if self.visited.len() >= MAX_FILES {
            return;
        }

        let pattern = if pattern.starts_with('/') {
            pattern.to_owned()
        } else {
            format!("{parent}/{pattern}")
        };
        for file in self.root.matching(&pattern) {
            self.read_file(file.path());
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::root::tree::{Item, Tree};

    #[test]
    fn includes_comments_and_loops_are_followed_as_ldconfig_does() {
        let mut tree = Tree::default();
        for (path, text) in [
            (
                "/etc/ld.so.conf",
                "\u{feff}/first/ # ours\r\n\r\ninclude ld.so.conf.d/*.conf\r\n/last",
            ),
            (
                "/etc/ld.so.conf.d/a.conf",
                "hwcap 1 nosegneg\n/a:/b\n#/not\ninclude /etc/ld.so.conf",
            ),
            ("/etc/ld.so.conf.d/b.conf.bak", "/not"),
        ] {
            tree.insert(path, Item::File(text.into()));
        }
        assert_eq!(
            super::folders(&tree.into()),
            ["/first", "/a", "/b", "/last"]
        );
    }

    #[test]
    fn a_comment_that_is_not_utf_8_hides_no_folder() {
        let mut tree = Tree::default();
        tree.insert(
            "/etc/ld.so.conf",
            Item::File(b"# f\xfcr CUDA\n/opt/lib\n".to_vec()),
        );
        assert_eq!(super::folders(&tree.into()), ["/opt/lib"]);
    }
}
