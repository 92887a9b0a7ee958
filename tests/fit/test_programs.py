"""Frameworks run unchanged under `rmm-ext fit`, and leave nothing behind."""

import http.server
import json
import threading
from pathlib import Path

import pytest

pytestmark = [pytest.mark.simulated, pytest.mark.timeout(900)]

JOBS = Path(__file__).with_name("jobs")
TORCHRUN = ["torchrun", "--nproc-per-node"]
MIB = 1 << 20


@pytest.fixture
def fitting(fit, tmp_path):
    def run(*command, options=(), steps=3, **keywords):
        before = set(tmp_path.rglob("*"))
        result = fit("--gpu", "h100", "--json", *options, "--", *command, **keywords)
        for allocator in ("torch", "rmm_ext"):
            found = result.answer[allocator]
            assert (found["verdict"], found["steps"]) == ("fits", steps), result.stdout
        assert set(tmp_path.rglob("*")) == before
        return result.answer

    return run


def test_one_rank_of_ddp_stands_for_two_nodes(fitting):
    answer = fitting(*TORCHRUN, 2, "--nnodes", 2, JOBS / "parallel.py", "ddp")
    assert answer["rmm_ext"]["allowance_bytes"] == 3 << 30
    assert "only rank 0 of 4 ran" in answer["not_seen"][1]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["fsdp", "tensor"])
def test_a_rank_holds_its_shard(fitting, kind):
    kinds = fitting(*TORCHRUN, 8, JOBS / "parallel.py", kind)["at_peak"]["kinds"]
    assert kinds["optimizer"] // MIB == 2 * 32 // 8


@pytest.mark.slow
def test_every_stage_of_a_pipeline_is_run(fitting):
    found = fitting(*TORCHRUN, 3, JOBS / "parallel.py", "pipeline")["rmm_ext"]
    assert found["ranks"] == [0, 1, 2]
    assert found["peak_allocated_bytes"] > 4 * 128 * MIB  # only the last stage is this wide


@pytest.mark.slow
@pytest.mark.parametrize("gpus", [1, 2])
def test_lightning(fitting, gpus):
    fitting("python", JOBS / "with_lightning.py", gpus, options=["--gpus", gpus])


@pytest.mark.slow
def test_generate_and_a_mixture_of_experts(fitting):
    answer = fitting("python", JOBS / "generating.py", steps=0)
    assert any("modeling_mixtral.py" in guess for guess in answer["guesses"])


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_timm_under_torch_compile(fitting, mode):
    fitting("python", JOBS / "compiled.py", mode)


@pytest.fixture
def hub(tmp_path_factory):
    """A server of our own with one small model. `sent` counts the bytes of its weights."""
    import transformers

    folder = tmp_path_factory.mktemp("model")
    shape = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(vocab_size=1000, num_attention_heads=4, **shape)
    transformers.LlamaForCausalLM(config).half().save_pretrained(folder)
    commit = "0" * 40

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if self.path.startswith("/api/"):
                files = [{"rfilename": path.name} for path in folder.iterdir()]
                body = json.dumps({"id": "own/model", "sha": commit, "siblings": files}).encode()
            else:
                body = (folder / Path(self.path).name).read_bytes()
            if wanted := self.headers["Range"]:
                body = body[: int(wanted.partition("-")[2]) + 1]
            self.send_response(200)
            headers = {"Content-Length": len(body), "ETag": len(body), "X-Repo-Commit": commit}
            for name, value in headers.items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command == "GET":
                server.sent += len(body) * self.path.endswith(".safetensors")
                self.wfile.write(body)

        do_HEAD = do_GET

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.sent = 0
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.slow
def test_trainer_with_lora_on_a_model_that_is_fetched_without_weights(
    fit, fitting, hub, tmp_path, tmp_path_factory
):
    env = {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HOME": tmp_path_factory.mktemp("home"),  # a download leaves the library's notes here
        "HF_HUB_CACHE": tmp_path / "hub",  # which must stay empty
        "RMM_EXT_CACHE_DIR": tmp_path_factory.mktemp("cache"),
    }
    command = ["python", JOBS / "trainer_lora.py", "own/model"]
    missing = fit("--gpu", "h100", "--json", "--", *command, env=env)
    assert missing.returncode == 4
    assert "Add `--fetch own/model`" in missing.answer["rmm_ext"]["cause"]

    fitting(*command, options=["--fetch", "own/model"], env=env)
    assert 0 < hub.sent < 10_000
