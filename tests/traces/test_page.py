import os
import random
import re
import shutil
from dataclasses import replace

from rmm_ext._trace.analysis.replay import replay
from rmm_ext._trace.report import page, terminal
from rmm_ext._trace.report.page import flame
from rmm_ext._trace.report.summary import summarize
from support import no_driver, run
from traces import traces
from traces.traces import MIB, OUT_OF_MEMORY, event

MARKUP = "</title></script><img id=injected src=x>"


def in_chromium(html, folder):
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    assert browser, "this test needs chromium on PATH"
    (folder / "page.html").write_text(html)
    flags = [
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--disable-dev-shm-usage",
        "--enable-logging=stderr",
        "--virtual-time-budget=60000",
        "--dump-dom",
    ]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)  # as root it will not start otherwise
    flags += [
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={folder / 'profile'}",
    ]
    result = run([browser, *flags, (folder / "page.html").as_uri()], env=no_driver())
    assert "CONSOLE" not in result.stderr  # script errors, and requests that the page forbids
    return re.sub(r"<script.*?</script>", "", result.stdout, flags=re.DOTALL)


def test_the_page_draws_offline_and_text_stays_text(tmp_path):
    failing = [*traces.one_block(300 * MIB), event(2 * 10**9, OUT_OF_MEMORY, 1 << 40)]
    text = dict.fromkeys(["command", "host", "gpu", "launcher", "started"], MARKUP)
    paths = [
        traces.write(tmp_path / "0", traces.one_block(100 * MIB), rank=0, **text),
        traces.write(tmp_path / "<img id=injected>", failing, rank=1, complete=False, **text),
    ]

    dom = in_chromium(page.render(summarize([replay(path) for path in paths])), tmp_path)

    assert 'id="status"' not in dom
    assert dom.count('js-plotly-plot"') == 3
    assert dom.count('class="js-fill"') == 8  # two owners on two ranks, each also in a legend
    assert re.search(r'class="annotation-text"[^>]*outlier', dom)
    assert 'id="injected"' not in dom
    assert "&lt;img id=injected src=x&gt;" in dom


def test_long_names_under_the_bars_keep_what_tells_them_apart(tmp_path):
    one = replay(traces.write(tmp_path / "a", traces.one_block(MIB)))
    names = [f"memory_snapshot_of_the_large_model_rank{n}_step_100000.pickle" for n in range(4)]
    job = [replace(one, process=replace(one.process, name=name)) for name in names]
    job[3] = replace(job[3], usages=(replace(one.usages[0], is_timed=False),))

    dom = in_chromium(page.render(summarize(job)), tmp_path)

    labels = re.findall(r'data-unformatted="([^"]*)(?:<|&lt;)br(?:>|&gt;)GPU 0"', dom)
    assert [re.search(r"^….*rank(\d).*…$", label)[1] for label in labels] == list("0123")
    assert max(map(len, labels)) < 30
    charts = dom.split('class="chart timeline')[1:]
    assert [' events"' in chart for chart in charts] == [False, False, False, True]


def leaking(names):
    job = traces.Script(rank=0)
    lines = [job.line((name, 7, name), 3, node=name, region=name) for name in names]
    passing = job.line(2)
    for _ in range(30):
        job.free(job.allocate(passing, MIB, 20))
        for line in lines:
            job.allocate(line, 4 * MIB)
    return job


def test_names_in_flame_graphs_and_verdicts_stay_text(tmp_path, capsys):
    name = '"><img id=injected src=x>[bold]\x1b[2J{{7*7}}'
    summary = summarize([replay(leaking([name]).write(tmp_path / "a"))])

    dom = in_chromium(page.render(summary), tmp_path)
    terminal.show(summary)

    assert dom.count('class="flame"') == 2  # the growth and the peak
    assert dom.count('">region "&gt;&lt;img id=injected src=x&gt;[bold] [2J{{7*7}}</button>') == 2
    assert 'id="injected"' not in dom and 'id="status"' not in dom
    shown = name.replace("\x1b", " ")
    assert f"{shown}:7 in {shown}" in capsys.readouterr().out


def test_a_bar_is_as_wide_as_its_share_of_its_caller(tmp_path):
    job = traces.Script()
    library = [(f"/site-packages/torch/{name}.py", 1, name) for name in ("inner", "outer")]
    job.allocate(job.line(*library, 20, 1), 6 * MIB)
    job.allocate(job.line(30, 1), 2 * MIB)
    job.allocate(job.line(2, region="kv"), 2 * MIB)
    [usage] = replay(job.write(tmp_path / "a")).usages

    def shape(bar):
        return {(child.label, child.percent): shape(child) for child in bar.children}

    assert shape(flame.draw(usage.peak.holders, budget=10_000)) == {
        ("train.py:1 in main", 80): {
            ("train.py:20 in main", 75): {("torch: inner.py:1 in inner", 100): {}},
            ("train.py:30 in main", 25): {},
        },
        ("region kv", 20): {("train.py:2 in main", 100): {}},
    }


def test_many_leaks_with_long_names_fit_in_5_mb(tmp_path):
    one = replay(leaking([f"{'<' * 600}{n}" for n in range(200)]).write(tmp_path / "a"))
    job = [replace(one, process=replace(one.process, rank=rank)) for rank in range(40)]
    html = page.render(summarize(job))
    assert html.count("The growth of") == 32 and len(html.encode()) < 5_000_000


def test_a_huge_job_fits_in_5_mb_and_keeps_its_outlier(tmp_path):
    events = traces.random_events(random.Random(0), 20_000, devices=1)
    text = dict.fromkeys(["command", "host", "gpu"], '"' * 1000)
    one = replay(traces.write(tmp_path / "a", events, complete=False, device=0, **text))
    [usage] = one.usages
    job = [replace(one, process=replace(one.process, rank=rank)) for rank in range(4096)]
    large = replace(usage, peak=replace(usage.peak, torch_bytes=1 << 43))
    job[3000] = replace(job[3000], usages=(large,))

    html = page.render(summarize(job))

    assert len(html.encode()) < 5_000_000
    assert "<h3>rank 3000, GPU 0" in html
    assert "of 4096" in html
