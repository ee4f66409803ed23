"""`placewise size`. What happens inside the job is tested in this process, which is quicker."""

import contextlib
import json
import os
import re
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

import placewise
from placewise import _size
from placewise._cli import main
from placewise._dry_run import DryRun
from placewise._options import Options
from placewise._report import Report
from placewise._report.rows import Memory
from placewise._sim.lifetime import Lifetime
from placewise._size import Course, job, start
from placewise._size.answer import Trial, largest, sizing_of

MIB, GIB = 1 << 20, 1 << 30


@pytest.fixture
def size(tmp_path, monkeypatch, environ):
    """Sizes a function, as the command sizes a program."""

    def run(function, steps=3, **settings):
        options = Options.checked(values=False, **settings)
        monkeypatch.setenv(_size.VARIABLE, _size.Settings(steps, str(tmp_path)).encode())
        simulation = Lifetime(options)
        simulation.start()
        try:
            start.install(simulation.patches, options)
            with contextlib.suppress(SystemExit):
                function()
        finally:
            simulation.stop()
        return Trial(simulation.report(), 0, Course.all_in(str(tmp_path)))

    return run


def text_of(trial):
    sizing = sizing_of(trial)
    return "\n".join([*sizing.details, sizing.verdict])


class Counted(nn.Linear):
    calls = 0

    def __init__(self):
        super().__init__(1024, 1024, device="cuda")

    def forward(self, x):
        type(self).calls += 1
        return super().forward(x).relu()


@pytest.fixture(autouse=True)
def no_calls_yet():
    Counted.calls = 0


def train(batches, accumulated=1, model=None):
    model = model or Counted()
    optimizer = torch.optim.AdamW(model.parameters())
    for number, batch in enumerate(batches, 1):
        model(batch.cuda()).mean().backward()
        if number % accumulated == 0:
            optimizer.step()
            optimizer.zero_grad()


def endless(rows=1024):
    while True:
        yield torch.randn(rows, 1024)


@pytest.mark.parametrize("steps", [2, 5])
def test_an_endless_job_stops_after_its_steps(size, steps):
    trial = size(lambda: train(endless()), steps)
    assert Counted.calls == steps
    assert (
        f"stopped after {steps} optimizer steps; the largest inputs were [1024, 1024]"
        in text_of(trial)
    )
    assert sizing_of(trial).status == 0


def test_a_long_accumulation_has_its_peak_and_its_time_from_few_calls(size):
    trial = size(lambda: train(endless(8192), 20))
    assert Counted.calls == 12 and trial.courses[0].steps == 3
    with placewise.simulate(values=False) as simulation:
        train([next(endless(8192))] * 40, 20)
    assert trial.report.peak_memory == simulation.report().peak_memory
    assert trial.report.step_time.seconds == pytest.approx(
        simulation.report().step_time.seconds, rel=0.05
    )


def test_the_job_goes_on_until_each_optimizer_has_its_state(size):
    def adversaries():
        models = Counted(), Counted()
        optimizers = [torch.optim.AdamW(model.parameters()) for model in models]
        for number, batch in enumerate(endless(8), 1):
            turn = number % 4 == 0
            models[turn](batch.cuda()).mean().backward()
            optimizers[turn].step()

    assert size(adversaries).fullest.by_use["optimizer state"] > 16 * MIB


def test_an_optimizer_that_never_steps_gives_no_verdict(size, monkeypatch):
    monkeypatch.setitem(job._MOST_BACKWARDS, True, 8)
    verdict = sizing_of(size(lambda: train(endless(8), 1000))).verdict
    assert verdict == "cannot tell: the optimizer took no step in 8 backward passes"


@pytest.mark.parametrize("keeps", [False, True])
def test_a_repeated_evaluation_is_left_out_unless_memory_grows(size, keeps):
    @torch.no_grad()
    def evaluate():
        model, batch, results = Counted(), torch.randn(1024, 1024, device="cuda"), []
        for _ in range(30):
            results.append(model(batch))
            assert (results[-1].shape, results[-1].is_cuda) == (batch.shape, True)
            del results[: not keeps]

    size(evaluate)
    assert Counted.calls == (30 if keeps else 2)


def padded(lengths):
    return torch.ones(len(lengths) * max(lengths), 1024)


LENGTHS = [5000 if index == 37 else 300 + index for index in range(60)]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(LENGTHS)


@pytest.mark.parametrize(
    "loader",
    [
        lambda **options: DataLoader(LENGTHS, shuffle=True, pin_memory=True, **options),
        lambda **options: DataLoader(Stream(), **options),
        lambda **options: DataLoader(
            LENGTHS, sampler=DistributedSampler(LENGTHS, 2, 0, False), **options
        ),
    ],
    ids=["shuffled", "stream", "on another rank"],
)
def test_the_steps_are_taken_on_the_largest_batch(size, loader):
    text = text_of(size(lambda: train(loader(batch_size=2, collate_fn=padded))))
    assert "the largest inputs were [10000, 1024]" in text
    assert "looked at all 30 batches of a loader, and the largest was used" in text


class OpenedInWorkers:
    lengths = None

    def __len__(self):
        return len(LENGTHS)

    def __getitem__(self, index):
        return self.lengths[index]

    def open(self, _):
        self.lengths = LENGTHS


def test_data_that_only_the_loaders_own_iterator_can_read(size):
    data, once = OpenedInWorkers(), ([index, index + 1] for index in range(0, 60, 2))
    for loader in (
        DataLoader(LENGTHS, batch_sampler=once, collate_fn=padded),
        DataLoader(data, 2, num_workers=1, worker_init_fn=data.open, collate_fn=padded),
    ):
        text = text_of(size(lambda loader=loader: train(loader)))
        assert "3 optimizer steps; the largest inputs were [10000, 1024]" in text


def test_batches_that_are_fetched_ahead_are_no_evaluation_and_an_unused_loader_is_named(size):
    def ahead():
        validation = DataLoader(range(9), batch_size=7)
        batches = iter(DataLoader([8] * 200, collate_fn=padded))
        train([next(batches).cuda() for _ in range(32)])
        return validation

    text = text_of(size(ahead))
    assert "cut short" not in text and "an unused loader with batches of 7" in text


@pytest.mark.parametrize(
    ("steps", "memory", "words"),
    [(0, "1GiB", "ended before it trained"), (1, "1GiB", "fits"), (1, "5GiB", "may not fit")],
)
def test_a_job_that_ends_early_fits_only_if_a_second_step_must(size, steps, memory, words):
    def briefly():
        model = Counted()
        if memory == "5GiB":
            model.more = nn.Parameter(torch.empty(1 << 29, device="cuda"))
        train([torch.ones(8, 1024)] * steps, model=model)

    assert words in sizing_of(size(briefly, memory=memory)).verdict


def test_batches_of_one_size_are_left_as_they_are(size):
    seen = []
    size(lambda: seen.extend(it.tolist() for it in DataLoader(range(5), batch_size=2)))
    assert seen == [[0, 1], [2, 3], [4]]


def test_a_long_evaluation_is_cut_short_and_what_it_keeps_is_counted(size):
    @torch.no_grad()
    def evaluate():
        model = Counted()
        loader = DataLoader([256] * 200, collate_fn=padded)
        return [model(batch.cuda()) for batch in loader]

    trial = size(evaluate)
    assert Counted.calls < 20 and "cut short" in text_of(trial)
    assert 200 * MIB < trial.fullest.peak_allocated < 220 * MIB


@pytest.mark.parametrize(
    ("gib", "status", "words"),
    [
        (10, 0, "fits on T4 (14.58 GiB), with 4.45 GiB to spare"),
        (14.25, 2, "cannot tell: too close to call"),
        (14.5, 1, "does not fit"),
        (60, 1, "does not fit on T4 (14.58 GiB): it lacks 45.55 GiB"),
    ],
)
def test_the_verdict_keeps_a_margin(size, gib, status, words):
    trial = size(lambda: torch.empty(int(gib * GIB), dtype=torch.uint8, device="cuda"), model="T4")
    assert sizing_of(trial).status == status and words in text_of(trial)
    assert ("by memory alone: A100-80GB" in text_of(trial)) == (gib == 60)


def trial_that_needs(need, status=0):
    gpu = Memory(0, None, 100 * GIB, need, need, 0, [], 1, [], [], needed=need, limit=100 * GIB)
    return Trial(Report("A100", memory=[gpu]), status, [])


@pytest.mark.parametrize(
    ("need", "most_trials"),
    [
        (lambda n: 20 + n / 3, 6),
        (lambda n: max(60, n / 2), 10),
        (lambda n: n * n / 700, 12),
        (lambda n: 40 * (1 + n // 100), 16),
        (lambda n: 1, 5),
    ],
)
def test_the_search_finds_the_largest_in_few_trials(need, most_trials):
    tried = []

    def run(number):
        tried.append(number)
        return trial_that_needs(int(need(number) * GIB))

    expected = max(n for n in range(1, 513) if need(n) <= 97)
    assert re.match(rf"the largest that fits is {expected}\b", largest(run, 1, 512)[1].verdict)
    assert len(set(tried)) == len(tried) <= most_trials


def test_a_search_says_if_nothing_fits_or_a_trial_fails():
    _, nothing = largest(lambda _: trial_that_needs(200 * GIB), 4, 9)
    assert (nothing.status, nothing.verdict.endswith("even with 4")) == (1, True)
    _, failed = largest(lambda number: trial_that_needs(GIB, status=number > 4), 4, 9)
    assert failed.status == 2 and failed.verdict.startswith("cannot tell: with 9, the job failed")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "name a script"),
        ("missing.py", "no file or command 'missing.py'"),
        ("--steps 1 job.py", "give 2 or more"),
        ("--largest 9..2 job.py {}", "rising range"),
        ("--largest 1..9 job.py", "needs {} in the command"),
        ("--model A1000 job.py", "unknown GPU model"),
        ("sbatch job.sh", "would start a real job"),
        ("bash job.sh", "Give its Python line"),
        ("job.sh", "Give its Python line"),
    ],
)
def test_a_command_that_cannot_be_sized_is_refused(
    write, tmp_path, monkeypatch, capsys, words, message
):
    write("job.py", ""), write("job.sh", "rm job.py")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PLACEWISE_OVERLAY", "0")
    monkeypatch.setenv("PATH", os.environ["PATH"])
    with pytest.raises(SystemExit, match="2"):
        main(["size", *words.split()])
    assert message in capsys.readouterr().err and (tmp_path / "job.py").exists()


# Whole commands.


@pytest.fixture
def command(python):
    def run(*words, status=0, **variables):
        done = python("-m", "placewise", "size", *words, **variables)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout, done.stderr.splitlines()[-1]

    return run


def test_a_job_that_uses_no_gpu_or_fails_gets_no_verdict(command):
    assert command("-c", "pass", status=2)[1] == "placewise: cannot tell: the job never used a GPU"
    assert command("A=3 python -c 'import os; exit(int(os.environ[\"A\"]))'", status=2)[1].endswith(
        "the job failed with status 3"
    )


@pytest.mark.slow
def test_the_example_fits_once_it_is_changed(command):
    words = "--model", "H100", Path(__file__).parents[2] / "examples" / "will_it_fit.py"
    assert command(*words, status=1)[1].startswith("placewise: does not fit on H100")
    assert command(*words, "--checkpointing")[1].startswith("placewise: fits on H100")


RANK = """
import os, sys, torch, torch.distributed as dist

def work(rank, size):
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", rank=rank, world_size=size)
    print("rank", dist.get_rank(), "of", dist.get_world_size(), "sees", torch.cuda.device_count())
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1024, 1024).cuda())
    optimizer = torch.optim.AdamW(model.parameters())
    while True:
        model(torch.ones(8, 1024).cuda()).sum().backward()
        optimizer.step()

if __name__ == "__main__" and sys.argv[1:]:
    torch.multiprocessing.spawn(work, (4,), nprocs=4)
elif __name__ == "__main__":
    work(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
"""
TORCHRUN = ("-m", "torch.distributed.run", "--nproc-per-node", 4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "ranks"),
    [
        ((*TORCHRUN, "--nnodes", 2, "job.py"), 8),
        (("--ranks", 64, *TORCHRUN, "job.py"), 64),
        (("job.py", "spawn"), 4),
    ],
)
def test_a_launcher_starts_rank_0_alone(command, write, words, ranks):
    write("job.py", RANK)
    output, last = command(*words)
    assert output == f"rank 0 of {ranks} sees 4\n" and last.startswith("placewise: fits on A100")


@pytest.mark.slow
def test_lightning_starts_rank_0_alone(command, write, tmp_path):
    pytest.importorskip("lightning")
    script = """
        import lightning, torch

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(1024, 1024)

            def training_step(self, batch):
                print("step of", self.trainer.world_size, torch.distributed.get_world_size())
                return self.layer(batch).sum()

            def configure_optimizers(self):
                return torch.optim.AdamW(self.parameters())

        trainer = lightning.Trainer(devices=4, num_nodes=2, enable_progress_bar=False)
        trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(64, 1024)))
    """
    write("job.py", script)
    output, last = command("job.py")
    assert output.count("step of 8 8") == 3 and last.startswith("placewise: fits")
    assert not (tmp_path / "lightning_logs").exists()


@pytest.mark.slow
def test_a_shell_script_changes_no_file_and_starts_no_real_job(command, write, tmp_path):
    with DryRun() as probe:
        if not probe.by_kernel:
            pytest.skip("this kernel allows no overlay")
    write("job.py", "import torch; torch.empty(1 << 34).cuda()")
    write("job.sh", f"srun true || PYTHONPATH=. {sys.executable} job.py; rm job.py")
    _, last = command("--report", "size.json", "job.sh", status=1)
    assert last.startswith("placewise: does not fit") and (tmp_path / "job.py").exists()
    assert json.loads((tmp_path / "size.json").read_text())["sizing"]["status"] == 1


def test_a_crash_is_no_fit_though_the_script_round_it_ends_well():
    trial = trial_that_needs(GIB)._replace(courses=[Course(error="KeyError"), Course(stopped=True)])
    assert sizing_of(trial).verdict == "cannot tell: the job failed with KeyError"


@pytest.mark.parametrize("flags", ["-Iu", "-X utf8 -Wignore -E"])
def test_an_isolated_python_is_guarded_too(command, write, flags):
    older = write("older.txt", "a month of training")
    write("job.py", "open('older.txt', 'w').close()")
    command(sys.executable, *flags.split(), "job.py", status=2, PLACEWISE_OVERLAY="0")
    assert older.read_text() == "a month of training"


def test_a_python_that_lacks_placewise_does_not_run_the_real_job(command, write, tmp_path):
    older = write("older.txt", "a month of training")
    write("other/placewise.py", "raise ImportError"), write("other/torch.py", "")
    write("job.py", "import torch; open('older.txt', 'w').close()")
    _, last = command(f"PYTHONPATH={tmp_path / 'other'}", "job.py", status=2, PLACEWISE_OVERLAY="0")
    assert "cannot tell" in last and older.read_text() == "a month of training"


def test_a_job_that_keeps_more_after_each_step_gets_no_verdict(size):
    kept = []
    trial = size(lambda: train(kept.append(it.cuda()) or it for it in endless(4096)))
    assert sizing_of(trial).verdict.startswith("cannot tell: it keeps 16.00 MiB more after each")
