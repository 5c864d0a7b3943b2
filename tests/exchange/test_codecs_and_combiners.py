"""Tests of the codecs, combiners, faults and parameter server rules against worked examples."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import tensor

from hvdarts.exchange.flat import FlatNetwork
from hvdarts.exchange.methods.channel import make_codec
from hvdarts.exchange.methods.codecs import MessageContext
from hvdarts.exchange.methods.combiners import combine_robustly, krum_scores
from hvdarts.exchange.methods.faults import corrupt, flatten_fault
from hvdarts.exchange.methods.server_scheduler import ServerScheduler, WorkerRequest
from hvdarts.exchange.options import ExchangeOptions
from hvdarts.exchange.world import World
from tests.exchange.toys import (
    assert_equals_sync,
    small_network,
    start_exchange,
    train_small_network,
    zero_parameters,
)

POINTS = [(0, 0), (1, 3), (2, 1), (3, 2), (4, 9), (10, 1), (50, -2)]


def codec_for(*shapes, **options):
    return make_codec(ExchangeOptions(**options), FlatNetwork(zero_parameters(*shapes)), seed=0)


def round_trip(codec, message, **context):
    """Encode and decode `message`, and return the decoded values and the bytes sent."""
    payload = codec.encode(torch.as_tensor(message, dtype=torch.float32), MessageContext(**context))
    assert payload.dtype == torch.uint8
    return codec.decode(payload, 0).tolist(), len(payload)


def test_dense_codec_is_exact_and_fp16_codec_rounds_to_half():
    assert round_trip(codec_for(2), [0.5, 3]) == ([0.5, 3], 8)
    assert round_trip(codec_for(1, codec="fp16"), [0.1]) == ([0.0999755859375], 2)


def test_topk_adds_unsent_entries_to_the_next_message():
    codec = codec_for(4, codec="topk")
    assert round_trip(codec, [1, -4, 3, 0]) == ([0, -4, 0, 0], 8)
    assert round_trip(codec, [1, 1, 1, 1]) == ([0, 0, 4, 0], 8)
    assert codec.residual.tolist() == [2, 1, 0, 1]


def test_topk_sends_exactly_k_among_ties_and_follows_its_ratio_schedule():
    codec = codec_for(100, codec="topk", topk_ratio=("0.29", "2:0.05"))
    assert [round_trip(codec, [1] * 100, epoch=e)[1] for e in range(4)] == [232, 232, 40, 40]


@given(
    st.lists(st.lists(st.integers(-99, 99), min_size=9, max_size=9), min_size=1), st.floats(0.01, 1)
)
def test_topk_messages_plus_residual_equal_the_input_sum(messages, ratio):
    codec = codec_for(9, codec="topk", topk_ratio=(str(ratio),))
    arrived = np.sum([round_trip(codec, message)[0] for message in messages], 0)
    assert (arrived + codec.residual.numpy() == np.sum(messages, 0)).all()


def test_change_codec_reuses_the_last_value_of_unsent_entries():
    options = {"change_threshold": ("0.5",), "change_alpha": 0.5, "change_beta": 0.5}
    codec, results = codec_for(4, codec="change", **options), []
    for message in [(2, 2, 2, 2), (4, 2.5, 2, 0), (4, 3, 3.5, 0)]:
        results.append((round(codec.threshold(0), 4), *round_trip(codec, message)))
        codec.observe(tensor(results[-1][1]))
    assert results == [(0, [2, 2, 2, 2], 32), (1, [4, 2, 2, 0], 16), (1.2247, [4, 2, 3.5, 0], 8)]
    assert codec.unsent.tolist() == [0, -1.25, 0, 0]


def test_change_codec_averages_a_window_and_sends_the_largest_changes():
    codec = codec_for(4, codec="change", change_topk=("0.25",), change_window=2)
    assert round_trip(codec, [2, 2, 2, 2]) == ([2, 2, 2, 2], 32)
    codec.observe(torch.ones(4))
    assert round_trip(codec, [4, 8, 2, 0]) == ([2, 5, 2, 2], 8)
    assert round_trip(codec, [9, 2, 2, 0]) == ([6.5, 5, 2, 2], 8)


def test_qsgd_matches_a_worked_example():
    codec = codec_for(4, codec="qsgd", quant_bits=4)
    payload = codec.quantise(tensor([14, -5, 0.5, 0]), tensor([0.5, 0.4, 0.8, 0.9]))
    assert codec.decode(payload, 0).tolist() == [14, -4, 2, 0]


@given(st.sampled_from([2, 4, 8]), st.integers(1, 40), st.lists(st.integers(-99, 99), min_size=1))
def test_qsgd_packs_its_bits_and_stays_within_one_level(bits, bucket, message):
    length = len(message)
    codec = codec_for(length, codec="qsgd", quant_bits=bits, quant_bucket=bucket)
    arrived, size = round_trip(codec, message)
    assert size == math.ceil(length * bits / 8) + 4 * math.ceil(length / bucket)
    for i, value in enumerate(message):
        scale = max(map(abs, message[i - i % bucket :][:bucket]))
        assert abs(arrived[i] - value) <= 1.0001 * scale / (2 ** (bits - 1) - 1)


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_qsgd_is_unbiased(bits):
    codec, message = codec_for(5, codec="qsgd", quant_bits=bits), [1, -0.3, 0.01, 0, 0.77]
    mean = np.mean([round_trip(codec, message, step=step)[0] for step in range(2000)], 0)
    assert mean == pytest.approx(message, abs=0.04 / (2 ** (bits - 1) - 1))


def test_powersgd_matches_a_worked_example():
    channel = start_exchange(zero_parameters((2, 3)), codec="powersgd", power_rank=1).channel
    channel.codec.right = [tensor([[[1.0], [0], [0]]])]
    combined, _ = channel.exchange(tensor([3.0, 5, 0, 4, 0, 5]), MessageContext())
    assert combined.tolist() == pytest.approx([3, 1.8, 2.4, 4, 2.4, 3.2])


def test_powersgd_sends_two_factors_for_each_matrix():
    _, exchange = train_small_network(codec="powersgd", power_rank=2)
    matrices, vectors = 2 * (6 + 27) + 2 * (5 + 24), 6 + 6 + 6 + 5
    assert {row["bytes_sent"] for row in exchange.take_measurements()} == {4 * (matrices + vectors)}


@pytest.mark.parametrize(
    ("name", "result", "rejected"),
    [
        ("median", (3, 1), None),
        ("trimmed", (3, 4 / 3), None),
        ("faba", (2, 3), [5, 6]),
        ("krum", (2, 1), [0, 1, 3, 4, 5, 6]),
    ],
)
def test_robust_combiners_match_worked_examples_despite_nonfinite_or_huge_messages(
    name, result, rejected
):
    combined, left_out = combine_robustly(name, list(tensor(POINTS).float()), 2)
    assert (combined.tolist(), left_out) == (pytest.approx(result), rejected)
    for bad in (math.nan, math.inf):  # Counts as (0, 0), the same as the point that it replaces.
        messages = list(tensor([(bad, 7), *POINTS[1:]]))
        assert combine_robustly(name, messages, 2)[0].tolist() == pytest.approx(result)
    huge = list(tensor([*POINTS[:-1], (3e38, -2)]))
    assert combine_robustly(name, huge, 2)[0].tolist() == pytest.approx(result)


def test_combiners_compute_mean_krum_score_even_median_and_break_ties_by_rank():
    channel = start_exchange(zero_parameters(2), codec="topk").channel
    assert channel.combine(list(tensor(POINTS).float())).tolist() == [10, 2]
    assert krum_scores(tensor(POINTS).float(), 2)[2] == 12
    assert combine_robustly("median", list(tensor([[1.0], [9], [2], [4]])), 1)[0] == 3
    line = list(tensor([[-1.0], [0], [1]]))
    assert combine_robustly("faba", line, 1)[1] == [0]
    assert combine_robustly("krum", line, 0)[0] == -1


def test_faults_corrupt_only_faulty_workers_reproducibly():
    assert flatten_fault(tensor([4.0, -1, 0, 3])).tolist() == [2, 0, 2, 2]
    assert flatten_fault(torch.zeros(2)).tolist() == [0, 0]
    options, message = ExchangeOptions(faulty=1, fault_scale=7), torch.ones(40_000)
    first, again, later, honest = (
        corrupt(message, options, World(), MessageContext(worker=worker, step=step))
        for worker, step in ((0, 1), (0, 1), (0, 2), (1, 1))
    )
    assert (first.mean(), first.std()) == pytest.approx((1, 7), abs=0.15)
    assert first.equal(again) and not first.equal(later) and honest.equal(message)


def test_ssp_scheduler_matches_a_worked_example():
    scheduler = ServerScheduler(ExchangeOptions(consistency="ssp", staleness=1), 2)
    weight = [0.0]
    results = []
    pulled = {0: (0.0, 0), 1: (0.0, 0)}

    def update(messages, lr_fraction):
        weight[0] -= 0.25 * lr_fraction * messages[0]

    for worker in (0, 0, 1):
        x, version = pulled.pop(worker)
        scheduler.handle_request(
            WorkerRequest(worker, True, version), 2 * (x - 8) if worker else x - 4, update
        )
        results.append((weight[0], scheduler.staleness[worker], scheduler.ready_workers()))
        for ready_worker in scheduler.ready_workers():
            del scheduler.unanswered[ready_worker]
            pulled[ready_worker] = weight[0], scheduler.version
    assert results == [(0.5, 0, [0]), (0.9375, 0, []), (2.9375, 2, [0, 1])]


def test_local_sgd_with_one_worker_equals_synchronous_sgd():
    assert_equals_sync(exchange="local", local_steps=3)
    assert_equals_sync(exchange="overlap", local_steps=3, compensation=("1",))
    assert_equals_sync(exchange="overlap", adaptive_steps=True, compensation=("1",))


def test_stored_vectors_do_not_depend_on_the_memory_layout():
    channels_last = small_network()
    contiguous = small_network().to(memory_format=torch.contiguous_format)
    expected = torch.cat([parameter.detach().flatten() for parameter in contiguous.parameters()])
    flat = FlatNetwork(channels_last)
    assert flat.to_stored(flat.weights).equal(expected) and not flat.weights.equal(expected)
    assert flat.from_stored(expected).equal(flat.weights)
