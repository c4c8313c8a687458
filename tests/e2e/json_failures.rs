//! With `--json`, a failure is JSON on stdout too.

use devagent_tests::*;
use serde_json::Value;

#[test]
fn a_failure_has_the_apis_form_and_the_same_message_as_on_stderr() {
    let node = Node::demo("h100");
    node.alloc("gpu:all");

    for (line, status, code) in [
        ("alloc gpu:1 --json", 4, "busy"),
        ("alloc gpu:9 --json", 3, "never"),
        ("alloc --json --ranks 2000 gpu", 4, "limit"),
        ("alloc --json", 2, "usage"),
        ("alloc --ttl soon gpu --json", 2, "usage"),
        ("ls --json --no-such-option", 2, "usage"),
        ("ls gpus7x --json", 2, "usage"),
        ("leases --json --demo nothing", 2, "usage"),
        ("rank --json --launcher nothing", 2, "usage"),
        ("nothing --json", 2, "usage"),
    ] {
        let output = node.fails(&format!("devagent {line}"), status, &[]);
        let failure: Value = serde_json::from_str(&output.stdout).expect(line);
        assert_eq!(failure["code"], code, "{line}");

        let message = failure["message"].as_str().unwrap();
        assert!(!message.is_empty(), "{line}");
        assert_has(&output.stderr, &[message]);
    }
}

#[test]
fn no_other_failure_prints_on_stdout() {
    let node = Node::demo("h100");
    assert_eq!(node.fails("devagent alloc gpu:9", 3, &[]).stdout, "");
    let line = "devagent run gpu:9 -- echo --json";
    assert_eq!(node.fails(line, 125, &[]).stdout, "");
}
