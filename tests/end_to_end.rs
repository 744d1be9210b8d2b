//! Has `cargo test` run the Python tests beside this file, against the binary that it just built.
//! They use clients that share no code with the worker: pika, psycopg and boto3.

use std::process::Command;

#[test]
fn the_real_binary_against_real_servers() {
    let status = Command::new("scripts/rig/python")
        .args(["-m", "pytest", "-q", "-n", "3", "--dist", "worksteal"])
        .env("IDENTITY_UPLOADER", env!("CARGO_BIN_EXE_identity-uploader"))
        .status()
        .expect("scripts/rig/python starts");
    assert!(status.success(), "see pytest's report above");
}
