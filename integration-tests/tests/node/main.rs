//! A lone node over TCP.

mod behaviour {
    use headrace_integration_tests::{Node, behaviour_suite};

    behaviour_suite!(Node::spec().flag("--capacity", "1GiB").start().into());
}
