//! Training under `mpirun`.

use super::*;

#[cfg(not(feature = "mpi"))]
#[test]
fn a_build_without_mpi_refuses_several_ranks() {
    let out = Out::new();
    for variable in ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE"] {
        assert_fails(out.train("hf-gpt2", "--device cpu").env(variable, "2"), 1, &["2 ranks", "--features mpi"]);
        assert!(!Path::new(&out.path()).exists());
    }
    out.train("hf-gpt2", "--device cpu --steps 1").env("OMPI_COMM_WORLD_SIZE", "1").assert().success();
}

#[cfg(feature = "mpi")]
mod open_mpi {
    use super::*;
    use std::{
        io::{BufRead, BufReader},
        process::{self, Stdio},
    };

    /// The ranks talk through shared memory and the loopback interface alone.
    const LOCAL: &str = "--allow-run-as-root --oversubscribe --bind-to none --timeout 600 --mca plm isolated \
                         --mca oob_tcp_if_include lo --mca pml ob1 --mca btl self,vader";

    /// One rank for each of `flags`. Each leaves its process id beside the folder.
    fn mpirun(out: &Out, flags: &[&str]) -> process::Command {
        let mut command = process::Command::new("mpirun");
        command.args(LOCAL.split_whitespace()).env_remove("SHADELM_DEVICE").stdin(Stdio::null());
        for (rank, flags) in flags.iter().enumerate() {
            command.args((rank > 0).then_some(":")).args(["-n", "1", "sh", "-c", r#"echo $$ > "$0"; exec "$@""#]);
            command.args([&out.beside(&format!("{rank}.pid")), env!("CARGO_BIN_EXE_shadelm")]).args(out.args("hf-gpt2", flags));
        }
        command
    }

    /// Starts two ranks, sends rank 1 a signal once some steps are done, and returns the job's exit status.
    fn signal_rank_1(out: &Out, flags: &str, signal: &str) -> Option<i32> {
        let mut job = mpirun(out, &[flags; 2]).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let mut lines = BufReader::new(job.stdout.take().unwrap()).lines();
        lines.nth(4).unwrap().unwrap();
        Command::new("sh").args(["-c", r#"kill -$0 $(cat "$1")"#, signal, &out.beside("1.pid")]).assert().success();
        lines.for_each(drop);
        job.wait().unwrap().code()
    }

    #[test]
    fn two_ranks_equal_one_with_twice_the_batch() {
        // Of 17 sequences, the last step has one.
        for flags in ["--device cpu --optimizer muon", "--device cpu --lora 4", "--device gpu"] {
            let (one, two, flags) = (Out::new(), Out::new(), format!("{flags} --math exact --seq 64 --lr 1e-3 --json"));
            one.train("hf-gpt2", &format!("{flags} --batch 4")).assert().success();
            let lines = stdout(Command::from(mpirun(&two, &[&*format!("{flags} --batch 2"); 2])).assert());
            assert_eq!(column(&lines, "step"), serde_json::json!([0, 1, 2, 3, 4, 5, 5]));
            for key in ["loss", "grad_norm", "val_loss"] {
                assert_ratios(&two.metrics(key), &one.metrics(key), 1e-4);
            }
        }
    }

    #[test]
    fn a_rank_that_is_stopped_or_killed_ends_the_job_which_resumes_to_the_same_bits() {
        let flags = "--device cpu --batch 1 --seq 8 --steps 300 --save-every 2 --lr 1e-3 --resume";
        let (out, unbroken) = (Out::new(), Out::new());
        assert_eq!(signal_rank_1(&out, flags, "TERM"), Some(130));
        let stopped = out.record()["step"].as_u64().unwrap();
        assert_eq!(numbers(&out.metrics("loss")).len() as u64, stopped);
        assert_ne!(signal_rank_1(&out, flags, "KILL"), Some(0));
        assert!((stopped..300).contains(&out.record()["step"].as_u64().unwrap()));

        assert_fails(&mut out.train("hf-gpt2", flags), 1, &["had 2 rank(s)", "mpirun -n 2"]);
        let flags = flags.replace("--save-every 2", "");
        [&out, &unbroken].into_iter().for_each(|out| drop(Command::from(mpirun(out, &[&*flags; 2])).assert().success()));
        assert!(out.files() == unbroken.files());
    }

    #[test]
    fn another_rank_s_error_is_printed_once() {
        let assert = Command::from(mpirun(&Out::new(), &["--device cpu", "--device cpu --val absent.bin"])).assert().code(1);
        let notes = String::from_utf8_lossy(&assert.get_output().stderr);
        assert!(notes.matches("absent.bin").count() == 1 && notes.contains("error: rank 1: absent.bin"), "{notes}");
    }
}
