"""Nothing is lost: resuming, signals, kills, and steps that are not finite."""

import copy
import csv
import multiprocessing
import os
import resource
import signal
import time

import numpy as np
import pandas
import pytest
import torch
from filelock import FileLock
from torch import nn
from torch.utils.data import DataLoader, Dataset

from fgan_train import Trainer, TrainingDiverged
from fgan_train.training.checkpoints import load_checkpoint

DATA = torch.linspace(-1, 1, 100).view(50, 2)


class Augmented(Dataset):
    def __len__(self):
        return len(DATA)

    def __getitem__(self, row):
        return DATA[row] + torch.randn(2)


def make_trainer(device="cpu", **options):
    torch.manual_seed(0)
    generator, critic = (
        nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, outputs))
        for outputs in (2, 1)
    )
    return Trainer(generator, critic, 2, "kl", device=device, **options)


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def saved(folder):
    return torch.load(folder / "checkpoint.pt", weights_only=True)


@pytest.mark.parametrize("options", [{}, {"update": "alternating", "critic_steps": 3}])
@pytest.mark.parametrize(
    "make_data",
    [
        lambda: DATA,
        Augmented,
        lambda: DataLoader(Augmented(), 7, shuffle=True),
        lambda: DataLoader(DATA, 8, shuffle=True, generator=torch.Generator().manual_seed(1)),
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(make_data, options, tmp_path):
    make_trainer(**options).fit(make_data(), 20, batch_size=8, out=tmp_path / "whole")
    for steps in (7, 10, 20):
        trainer = make_trainer(**options)
        torch.manual_seed(steps)
        trainer.fit(make_data(), steps, batch_size=8, out=tmp_path / "parts", resume=True)
    assert_same(saved(tmp_path / "whole"), saved(tmp_path / "parts"))
    assert saved(tmp_path / "parts")["format_version"] == 1


def test_an_existing_run_is_never_overwritten(tmp_path):
    make_trainer().fit(DATA, 3, out=tmp_path)
    before = saved(tmp_path)
    with pytest.raises(FileExistsError, match="already holds a run"):
        make_trainer().fit(DATA, 5, out=tmp_path)
    with FileLock(tmp_path / ".lock"), pytest.raises(FileExistsError, match="another process"):
        make_trainer().fit(DATA, 5, out=tmp_path, resume=True)
    assert_same(saved(tmp_path), before)


def test_a_failed_save_leaves_the_last_checkpoint(tmp_path):
    make_trainer().fit(DATA, 3, out=tmp_path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"cannot write .*checkpoint\.pt: File too large"):
            make_trainer().fit(DATA, 6, out=tmp_path, resume=True, progress=False)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert saved(tmp_path)["steps"] == 3


@pytest.mark.parametrize("rate", [np.float64(1e-3), np.float32(1e-3)])
def test_a_numpy_rate_resumes_and_so_does_one_that_is_already_on_disk(rate, tmp_path):
    make_trainer(lr=rate).fit(DATA, 2, out=tmp_path)
    state = saved(tmp_path)
    state["optimizers"]["generator"]["param_groups"][0]["lr"] = rate / 2
    torch.save(state, tmp_path / "checkpoint.pt")
    make_trainer().fit(DATA, 4, out=tmp_path, resume=True)
    assert saved(tmp_path)["optimizers"]["generator"]["param_groups"][0]["lr"] == rate / 2


@pytest.mark.parametrize("note", [lambda: 0, csv.excel()])
def test_a_state_that_could_not_be_loaded_is_refused_at_the_start(note, tmp_path):
    trainer = make_trainer()
    trainer.optimizers["critic"].param_groups[0]["note"] = note
    with pytest.raises(ValueError, match=r"cannot save.*(lambda|csv\.excel)"):
        trainer.fit(DATA, 5, out=tmp_path)
    assert trainer.steps == 0


def test_a_flipped_bit_is_noticed_or_harmless(tmp_path):
    make_trainer().fit(DATA, 1, out=tmp_path)
    path, state, noticed = tmp_path / "checkpoint.pt", saved(tmp_path), 0
    content = path.read_bytes()
    weights = content.index(state["averaged"]["0.weight"].numpy().tobytes())
    for place in [weights, *range(0, len(content), 211)]:
        path.write_bytes(content[:place] + bytes([content[place] ^ 4]) + content[place + 1 :])
        try:
            loaded = load_checkpoint(path)
        except ValueError as error:
            noticed += "damaged" in str(error)
        else:
            assert place != weights
            assert_same(loaded, state)
    assert noticed > 20


def test_the_log_loses_rows_past_the_checkpoint(tmp_path):
    make_trainer().fit(DATA, 4, out=tmp_path, log_every=2)
    with (tmp_path / "log.csv").open("a") as log:
        log.write("6,0,0,0,0,0,0,0\n1")
    make_trainer().fit(DATA, 8, out=tmp_path, log_every=2, resume=True)
    log = pandas.read_csv(tmp_path / "log.csv")
    assert log["step"].tolist() == [2, 4, 6, 8]
    assert (log["objective"] != 0).all()


@pytest.mark.parametrize(
    "save",
    [
        lambda log: "\ufeff" + log.to_csv(index=False, lineterminator="\r\n\r\n"),
        lambda log: log.to_csv(index=False).rstrip(),
        lambda log: log.to_csv(index=False, sep=";", decimal=","),
        lambda log: log.iloc[:, ::-1].to_csv(sep="\t", quoting=csv.QUOTE_ALL),
    ],
)
def test_a_log_that_was_saved_again_loses_nothing(save, tmp_path):
    path = tmp_path / "log.csv"
    rows = make_trainer().fit(DATA, 4, out=tmp_path, log_every=2)
    notes = ["007", "déjà vu,\nagain"]
    path.write_bytes(save(pandas.read_csv(path).assign(notes=notes)).encode())
    rows += make_trainer().fit(DATA, 6, out=tmp_path, resume=True)
    log = pandas.read_csv(path, keep_default_na=False)
    pandas.testing.assert_frame_equal(log[list(rows[0])], pandas.DataFrame(rows))
    assert log["notes"].tolist() == [*notes, ""]


@pytest.mark.parametrize(
    "text", ["My run\nstep,loss\n1,2\n", "step,loss\nmean,2\n1,2\n", 'step,note\n1,"open\n']
)
def test_an_unreadable_log_is_named_and_kept(text, tmp_path):
    make_trainer().fit(DATA, 1, out=tmp_path)
    (tmp_path / "log.csv").write_text(text)
    with pytest.raises(ValueError, match=r"line 2 of .*log\.csv"):
        make_trainer().fit(DATA, 2, out=tmp_path, resume=True)
    assert (tmp_path / "log.csv").read_text() == text


def test_a_fractional_total_of_steps_is_saved_at_its_end(tmp_path):
    make_trainer().fit(DATA, len(DATA) / 8, out=tmp_path)
    assert saved(tmp_path)["steps"] == 7


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:5000]), "damaged"),
        (lambda path: path.write_bytes(b""), "damaged"),
        (lambda path: torch.save(nn.Linear(1, 1), path), "not a checkpoint"),
        (lambda path: torch.save({"format_version": 2}, path), "format version 2"),
    ],
)
def test_unreadable_checkpoints_are_named(write, message, tmp_path):
    make_trainer().fit(DATA, 1, out=tmp_path)
    write(tmp_path / "checkpoint.pt")
    with pytest.raises(ValueError, match=message):
        load_checkpoint(tmp_path / "checkpoint.pt")


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_step_that_is_not_finite_changes_nothing(poison, device):
    trainer = make_trainer(device)
    trainer.step(DATA)
    before = copy.deepcopy(trainer.state_dict())
    assert trainer.step(DATA.index_fill(0, torch.tensor(3), poison))["skipped"] == 1
    after = trainer.state_dict()
    for state in (before, after):
        del state["steps"]
    assert_same(after, before)
    assert trainer.step(DATA)["skipped"] == 0


def test_persistent_failure_stops_with_the_cause_and_the_last_good_checkpoint(tmp_path):
    make_trainer().fit(DATA, 5, out=tmp_path)
    with pytest.raises(TrainingDiverged, match=r"data holds NaN.*checkpoint\.pt, at step 5"):
        make_trainer().fit(
            DATA * torch.nan, 1000, out=tmp_path, resume=True, log_every=10, checkpoint_seconds=0
        )
    assert saved(tmp_path)["steps"] == 5


def test_a_generator_that_never_moves_stops_an_alternating_run():
    trainer = make_trainer(update="alternating", critic_steps=2)
    trainer.generator[0].weight.register_hook(lambda gradient: gradient * torch.nan)
    with pytest.raises(TrainingDiverged, match="step 40: 20 updates in a row"):
        trainer.fit(DATA, 100, log_every=10)


@pytest.fixture
def interrupted():
    """A trainer that gets Ctrl-C during its seventh step."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs ignore it.
    trainer = make_trainer()
    trainer.critic.register_forward_hook(
        lambda *_: signal.raise_signal(signal.SIGINT) if trainer.steps == 6 else None
    )
    yield trainer
    signal.signal(signal.SIGINT, before)


def test_an_ignored_signal_does_not_end_the_run(interrupted):
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    interrupted.fit(DATA, 10)
    assert interrupted.steps == 10


def test_ctrl_c_finishes_the_step_and_saves(interrupted, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        interrupted.fit(DATA, 100, out=tmp_path)
    unbroken = make_trainer()
    unbroken.fit(DATA, 7)
    assert_same(saved(tmp_path)["networks"], unbroken.networks.state_dict())


def exit_code(train, *arguments):
    """Of a new process. They share one import of torch, which takes seconds."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["fgan_train", "pandas", "pytest", "torch._dynamo"])
    child = context.Process(target=train, args=arguments)
    child.start()
    child.join()
    return child.exitcode


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_killed_process_resumes_exactly(number, tmp_path):
    """SIGKILL comes in the middle of writing a checkpoint."""
    assert exit_code(train_until_killed, number, tmp_path) == -number
    assert saved(tmp_path)["steps"] == (7 if number == signal.SIGTERM else 4)
    resumed, unbroken = make_trainer(), make_trainer()
    resumed.fit(DATA, 12, out=tmp_path, resume=True)
    unbroken.fit(DATA, 12)
    assert_same(resumed.state_dict(), unbroken.state_dict())


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_that_also_ends_the_loaders_workers_saves(number, tmp_path):
    assert exit_code(train_until_the_group_is_signalled, number, tmp_path) == -number
    assert saved(tmp_path)["steps"] == 7


def train_until_the_group_is_signalled(number, folder):
    os.setsid()
    signal.signal(number, signal.SIG_DFL)  # nohup ignores SIGHUP.
    trainer = make_trainer()

    @trainer.generator.register_forward_hook
    def kill(*_):
        if trainer.steps == 6:
            worker = multiprocessing.active_children()[0]
            assert os.getpgid(worker.pid) == os.getpid()  # The group is this test's own.
            os.killpg(os.getpid(), number)
            time.sleep(0.5)  # So that the worker ends in the middle of the step.

    loader = DataLoader(DATA, 4, num_workers=1, multiprocessing_context="fork")
    trainer.fit(loader, 100, out=folder, progress=False)


def train_until_killed(number, folder):
    torch.set_num_threads(1)
    trainer = make_trainer()

    def kill(*_):
        if trainer.steps == 6:
            os.kill(os.getpid(), number)

    if number == signal.SIGKILL:
        os.fsync = kill
    else:
        trainer.critic.register_forward_hook(kill)
    trainer.fit(DATA, 100, out=folder, log_every=2, checkpoint_seconds=0, progress=False)
