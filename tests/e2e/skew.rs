//! A command and an agent of different releases, or for different machines.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::mpsc;
use std::thread;

use devagent_tests::*;

/// Plays an agent of another release, which lists `inventory` and refuses all else. Gives the
/// bodies that it is sent.
fn other_agent(node: &mut Node, inventory: Value) -> mpsc::Receiver<Value> {
    node.use_socket();
    let listener = UnixListener::bind(node.path("agent.sock")).unwrap();
    let (sender, bodies) = mpsc::channel();
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let head = read_request(&stream, &sender);
            let refusal = json!({"code": "postponed", "message": "not in this test"});
            let (status, body) = if head[0].starts_with("GET /v1/devices") {
                (200, &inventory)
            } else {
                (409, &refusal)
            };
            let body = body.to_string();
            write!(
                stream,
                "HTTP/1.1 {status} -\r\ncontent-length: {}\r\n\r\n{body}",
                body.len()
            )
            .unwrap();
        }
    });
    bodies
}

/// Returns the lines of a request's head, and sends its body, if it has one, to `bodies`.
fn read_request(stream: &UnixStream, bodies: &mpsc::Sender<Value>) -> Vec<String> {
    let mut reader = BufReader::new(stream);
    let lines = reader.by_ref().lines().map(Result::unwrap);
    let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();

    if let Some(length) = head
        .iter()
        .find_map(|line| line.strip_prefix("content-length: "))
    {
        let body = reader.take(length.parse().unwrap());
        bodies.send(serde_json::from_reader(body).unwrap()).unwrap();
    }
    head
}

#[test]
fn a_newer_agents_words_are_listed_and_its_devices_are_not_asked_for() {
    for field in ["/kind", "/vendor", "/family", "/health/state"] {
        let mut node = Node::new("goya");
        let mut inventory = node.json("devagent ls --json");
        *inventory["devices"][0].pointer_mut(field).unwrap() = json!("future");
        let bodies = other_agent(&mut node, inventory.clone());
        assert_eq!(node.json("devagent ls --json"), inventory);
        assert_has(&node.ok("devagent ls"), &["hl0 only a newer release"]);
        node.fails("devagent alloc all", 1, &["not in this test"]);
        assert_eq!(
            bodies.try_recv().unwrap()["within"],
            json!([inventory["devices"][1]["id"]]),
            "{field}"
        );
    }
}

#[test]
fn an_older_agent_is_sent_only_the_fields_in_use() {
    let mut node = Node::new("h100");
    let inventory = node.json("devagent ls --json");
    let bodies = other_agent(&mut node, inventory);
    node.fails("devagent alloc gpu:1", 1, &["not in this test"]);
    let body = bodies.try_recv().unwrap();
    let fields = body
        .as_object()
        .unwrap()
        .keys()
        .filter(|field| *field != "near_cpus");
    assert_eq!(fields.collect::<Vec<_>>(), ["request", "token"]);
}

#[test]
fn state_of_a_newer_release_is_kept() {
    let mut node = Node::new("hl205");
    let agent = node.serve();
    node.ok("devagent cordon accel1");
    drop(agent);
    node.write(
        "state/devices.json",
        node.read("state/devices.json")
            .replacen('{', r#"{"new":[7],"#, 1),
    );
    node.ok(
        "sed -i 's/\"verbs\"/\"future\"/; s/\"accel2\"/&,\"colour\":\"red\"/' state/devices.json",
    );
    let _agent = node.serve();
    node.ok("devagent cordon accel3");
    assert_eq!(node.device("accel1")["health"]["state"], "cordoned");
    assert_has(
        &node.read("state/devices.json"),
        &[r#""new":[7]"#, r#""colour":"red""#],
    );
}

#[test]
fn a_demo_is_never_taken_for_another_machine() {
    let mut node = Node::demo("h100");
    let unnamed = node.spawn("exec devagent serve");
    unnamed.wait_to_say(&format!(
        "serving 16 devices at {}",
        node.path("local").display()
    ));
    assert_eq!(node.ok("ls local/*/*.sock.state/devices.json | wc -l"), "1");

    let _agent = node.serve();
    assert_has(&node.ok("devagent --demo goya ls"), &["hl0"]);
    node.fails(
        "devagent --demo goya --socket agent.sock ls",
        2,
        &["does not serve the demo goya"],
    );
    node.fails("devagent --demo h1000 rank", 2, &["h100"]);
}
