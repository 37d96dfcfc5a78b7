//! `headrace doctor` on a machine with a NIC and raw drives.

use headrace_integration_tests::assert_mentions;

use crate::{Afterwards, DRIVES, NIC_ADDRESS, shell, spec_on, transfers::nic_packets};

#[test]
fn doctor_makes_a_transfer_over_the_nic_and_finds_a_small_mtu() {
    let node = spec_on(&DRIVES).trusted_ip(NIC_ADDRESS).start();
    let packets = nic_packets("rxe0");
    let finding = node.cli().doctor();
    for (check, words) in [
        ("GID and MTU", &["rxe0", NIC_ADDRESS, "4096"][..]),
        ("rdma", &["read it back", "this client uses it"]),
        ("tcp", &["read it back"]),
        ("direct I/O", &["/dev/nvme"]),
    ] {
        let (is_problem, detail) = finding(check);
        assert!(!is_problem, "{detail}");
        assert_mentions(detail, words);
    }
    assert!(nic_packets("rxe0") - packets >= 512, "1 MiB each way, in packets of at most 4 KiB");

    let _restore = Afterwards("ip link set eth0 mtu 9000");
    shell("ip link set eth0 mtu 1500");
    let (is_problem, detail) = node.cli().doctor()("GID and MTU");
    assert!(is_problem);
    assert_mentions(detail, &["1024 bytes", "4200"]);
}
