//! The Python package, installed from its wheel.

use std::path::PathBuf;
use std::sync::OnceLock;

use crate::node::Node;
use crate::paths::binary;
use crate::rig::programs;
use crate::shell::Shell;

/// Puts a virtual environment first on the node's `PATH`, with a wheel of the binary under test
/// installed in it. It also finds the packages of the `python` rig, such as pytest.
pub fn python(node: &mut Node) -> bool {
    static ENVIRONMENT: OnceLock<PathBuf> = OnceLock::new();
    if !programs("python", node) {
        return false;
    }

    let environment = ENVIRONMENT.get_or_init(|| install(node));
    node.add_to_path(&environment.join("bin").to_string_lossy());
    node.set("VIRTUAL_ENV", environment.display());
    true
}

/// The environment lies beside the binary, where each run of the tests replaces the last one's.
fn install(node: &Node) -> PathBuf {
    let environment = binary().with_file_name("python-environment");
    node.ok(&format!(
        r#"rig=$($CHECKOUT/tests/rigs/python interpreter); new={}
           $rig -m venv --clear --without-pip $new
           $CHECKOUT/packaging/wheel $BINARY $new/wheel
           $rig -m pip --python $new/bin/python install --no-index $new/wheel/*.whl
           echo ${{rig%/bin/*}}/lib/*/site-packages >$(echo $new/lib/*/site-packages)/rig.pth"#,
        environment.display()
    ));
    environment
}
