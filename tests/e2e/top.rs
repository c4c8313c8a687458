//! `top` in a pseudo-terminal, and as one answer.

use devagent_tests::*;
use rustix::process::Signal;

#[test]
fn the_screen_follows_keys_and_a_resize() {
    let mut node = Node::demo("h100");
    let _agent = node.serve();
    let lease = node.alloc("gpu2");
    let mut top = Terminal::start(&node, "devagent top", 80, 24);
    let screen = top.wait_to_show(&["DEMO", "gpu7", "mlx5_7", "Gb/s", "■", "q quit", &lease]);
    assert!(!screen.contains("MODEL  BUSY"), "{screen}");
    top.resize(160, 40);
    top.wait_to_show(&["H100", "MHZ", "LINKS OUT"]);
    top.press("?").wait_to_show(&["reverse the order"]);
    top.press(&format!("?s/{lease}\r"))
        .wait_to_show(&["sort: busy", "filter: ", "gpu2"]);
    wait_for(false, || top.screen().contents().contains("gpu1"));
    top.resize(3, 2);
    top.resize(80, 24);
    top.press("q");
    top.wait_until_restored();
}

#[test]
fn many_devices_scroll_and_no_color_is_kept() {
    let node = Node::demo("mi300x-cpx");
    let top = Terminal::start(&node, "NO_COLOR=1 devagent top", 80, 16);
    top.wait_to_show(&["Devices 1-", "of 16"]);
    top.press("\x1b[F").wait_to_show(&["-16 of 16", "gpu15"]);
    let screen = top.screen();
    assert!((0..16).all(|row| {
        (0..80).all(|column| screen.cell(row, column).unwrap().fgcolor() == Default::default())
    }));
}

#[test]
fn every_ending_restores_the_terminal() {
    let node = Node::demo("goya");
    for signal in [
        None,
        Some(Signal::TERM),
        Some(Signal::INT),
        Some(Signal::HUP),
        Some(Signal::QUIT),
    ] {
        let mut top = Terminal::start(&node, "ulimit -c 0; exec devagent top", 80, 24);
        top.wait_to_show(&["hl0"]);
        if let Some(signal) = signal {
            top.signal(signal);
        } else {
            top.press("\x03");
        }
        top.wait_until_restored();
    }
}

#[test]
fn an_agent_that_stops_is_named_and_waited_for() {
    let mut node = Node::demo("goya");
    let agent = node.serve();
    let top = Terminal::start(&node, "devagent top --interval 250ms", 120, 24);
    top.wait_to_show(&["hl0"]);
    drop(agent);
    top.wait_to_show(&["These readings are old"]);
    let _agent = node.serve();
    top.wait_to_show(&["q quit"]);
}

#[test]
fn idle_keeps_what_is_held_and_does_nothing() {
    let mut node = Node::demo("h100");
    assert_has(
        &node.ok("devagent top | cat"),
        &["BUSY", "gpu7", "RECEIVED", "(DEMO: made-up readings)"],
    );
    assert_has(
        &node.run("devagent top --idle 5m").stderr,
        &["only an agent knows"],
    );
    node.fails("devagent top gup", 2, &["gpu"]);
    let _agent = node.serve();
    node.alloc("gpu2 gpu3");
    assert_eq!(names(&node.json("devagent top --json --idle 0")), "gpu3");
    wait_for("gpu3", || {
        names(&node.json("devagent top --json --idle 1s"))
    });
    assert_eq!(
        node.ok("devagent top --idle 30m"),
        "No device has been held and idle for 30m."
    );
}

#[test]
fn a_terminal_may_claim_any_size() {
    let node = Node::demo("goya");
    let mut top = Terminal::start(
        &node,
        "stty rows 65535 cols 65535; exec devagent top",
        80,
        24,
    );
    top.wait_to_show(&["q quit"]);
    top.press("q");
    top.wait_until_restored();
}

#[test]
fn a_signal_ends_it_while_the_output_is_stopped() {
    let node = Node::demo("goya");
    let line = "devagent top </dev/tty & echo $! >pid; wait $!; echo $? >status; stty -a >modes";
    let top = Terminal::start(&node, line, 80, 24);
    top.wait_to_show(&["hl0"]);
    node.ok("stty -F /proc/$(cat pid)/fd/1 ixon");
    top.press("\x13s");
    wait_for(true, || {
        node.ok("cat /proc/$(cat pid)/wchan").contains("wait_woken")
    });

    node.ok("kill $(cat pid)");
    wait_for("143\n", || node.read("status"));
    wait_for(true, || node.read("modes").contains(" icanon"));
}
