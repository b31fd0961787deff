//! `--optimizer muon`

use super::*;

#[test]
fn steps_match_pytorch() {
    let expected = read_json(fixture("hf-llama3/train-muon.json"));
    for device in DEVICES {
        let (out, flags) = (Out::new(), format!("{} --device {device} --math exact --optimizer muon", recipe(&expected)));
        out.train("hf-llama3", &flags).assert().success();
        assert_close(&out.metrics("loss"), &expected["losses"], 5e-4);
        assert_ratios(&out.metrics("grad_norm"), &expected["grad_norms"], 1e-3);
    }
}

#[test]
fn an_adapter_or_a_run_that_began_with_adamw_is_refused() {
    let (out, flags) = (Out::new(), "--device cpu --steps 1 --resume --optimizer");
    assert_fails(&mut out.train("hf-gpt2", &format!("{flags} muon --lora 4")), 1, &["--optimizer muon", "--lora"]);
    assert!(!Path::new(&out.path()).exists());
    out.train("hf-gpt2", &format!("{flags} adamw")).assert().success();
    assert_fails(&mut out.train("hf-gpt2", &format!("{flags} muon")), 1, &["--optimizer was \"adamw\""]);
}
