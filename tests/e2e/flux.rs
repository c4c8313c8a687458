//! A real Flux instance. Debian 12 has no package of it, so these run only on request.

use devagent_tests::*;
use itertools::Itertools;

use crate::manual::{APP, blocks};

#[test]
#[ignore = "needs flux-core on the PATH"]
fn the_recipe_gives_each_rank_a_gpu() {
    let node = Node::demo("h100");
    node.write("test", APP);
    node.write(
        "recipe",
        blocks("docs/test-suites.md", "sh")
            .iter()
            .find(|block| block.starts_with("flux"))
            .unwrap(),
    );
    let printed = node.ok("flux start sh -e recipe");
    assert_eq!(
        printed
            .lines()
            .filter(|line| line.starts_with("GPU-"))
            .unique()
            .count(),
        4,
        "{printed}"
    );
}

#[test]
#[ignore = "needs flux-core on the PATH"]
fn both_exports_describe_the_node() {
    let node = Node::demo("h100");
    node.ok(
        "as_here() { devagent export $1 | sed s/demo-h100/$(hostname)/; }; as_here flux >R
         printf '[resource]\\nnoverify = true\\n' | tee by-file.toml >by-config.toml
         echo \"path = '$PWD/R'\" >>by-file.toml; as_here flux-config >>by-config.toml",
    );
    for config in ["by-file.toml", "by-config.toml"] {
        let free = node.ok(&format!(
            "flux start --config-path {config} flux resource list -s all -no '{{ncores}} {{ngpus}}'"
        ));
        assert_eq!(free, "112 8", "{config}");
    }
}
