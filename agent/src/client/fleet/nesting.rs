//! Finds the end of a JSON object or array that arrives in parts.

#[derive(Default)]
pub(super) struct Nesting {
    depth: usize,
    is_in_string: bool,
    is_escaped: bool,
}

impl Nesting {
    /// Scans the next part. If the object or array ends in this part, returns the length up to and
    /// including its closing bracket.
    pub fn find_end(&mut self, part: &[u8]) -> Option<usize> {
        for (offset, &byte) in part.iter().enumerate() {
            if self.is_in_string {
                self.scan_in_string(byte);
                continue;
            }

            match byte {
                b'"' => self.is_in_string = true,
                b'{' | b'[' => self.depth += 1,
                b'}' | b']' => {
                    self.depth = self.depth.saturating_sub(1);
                    if self.depth == 0 {
                        return Some(offset + 1);
                    }
                }
                _ => {}
            }
        }
        None
    }

    fn scan_in_string(&mut self, byte: u8) {
        if self.is_escaped {
            self.is_escaped = false;
        } else if byte == b'\\' {
            self.is_escaped = true;
        } else if byte == b'"' {
            self.is_in_string = false;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn brackets_in_strings_do_not_count() {
        let mut nesting = Nesting::default();
        assert_eq!(nesting.find_end(br#"{"a": ["}\"#), None);
        assert_eq!(nesting.find_end(br#""]\\"]} more"#), Some(7));
    }
}
