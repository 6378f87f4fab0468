"""vLLM's own engine core, scheduler, cache planning and model classes, with no kernel.

The worker builds the real model, so that its layers say what cache they need. In place of running it, each step writes
values that are made from the weights and the tokens so far, and checks every byte that attention would read.
"""

import hashlib
import itertools
import json
import os
import queue
import threading
import traceback
from concurrent.futures import Future
from pathlib import Path

import psutil
import torch
from rekindle_vllm.__main__ import CONNECTOR, _engine_config
from releases import has_triton, step_output
from vllm import SamplingParams
from vllm.config import set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment, kv_transfer
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.engine.core import EngineCore, EngineCoreProc
from vllm.v1.executor import UniProcExecutor
from vllm.v1.request import Request
from vllm.v1.worker.cpu.attn_utils import get_kv_cache_layer_configs
from vllm.v1.worker.cpu.kv_connector import ActiveKVConnector
from vllm.v1.worker.utils import allocate_kv_cache
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

BLOCK = 32
FLAGS = ["--enforce-eager", "--dtype", "bfloat16", "--block-size", str(BLOCK), "--max-model-len", "2048"]
FLAGS += ["--max-num-batched-tokens", "256", "--max-num-seqs", "8"]


def model_folder(name):
    return os.path.join(os.environ["MODELS"], name)


def read_weights(folder):
    return int.from_bytes(hashlib.sha256(Path(folder, "model.safetensors").read_bytes()).digest()[:7], "little")


class Worker(WorkerBase):
    scheduler = None  # for the block tables, which a real worker keeps a copy of

    def init_device(self):
        init_distributed_environment(1, 0, self.distributed_init_method, 0, "gloo")
        ensure_model_parallel_initialized(1, 1)

    def load_model(self):
        with set_default_torch_dtype(self.model_config.dtype):
            self.model = initialize_model(self.vllm_config)
        self.weights = read_weights(self.model_config.model)
        self.tokens, self.started_at, self.wrong = {}, {}, set()

    def get_kv_cache_layer_configs(self):
        return get_kv_cache_layer_configs(self.vllm_config)

    def determine_available_memory(self):
        return 1 << 30

    def initialize_from_config(self, kv_config):
        kv_transfer.ensure_kv_transfer_initialized(self.vllm_config, kv_config)
        tensors = allocate_kv_cache(kv_config, torch.device("cpu"), self.cache_config.get_resolved_kv_cache_layout())
        self.groups, self.connector = kv_config.kv_cache_groups, ActiveKVConnector(self.vllm_config, tensors)
        self.layers = {name: tensor.view(torch.int64) for name, tensor in tensors.items()}

    def compile_or_warm_up_model(self):
        return CompilationTimes(0, 0)

    def get_kv_connector_handshake_metadata(self):
        return {(0, 0): self.connector.kv_connector.get_handshake_metadata()}

    def execute_model(self, step):
        self.connector.pre_forward(step)
        for layer in self.layers.values():
            layer[step.new_block_ids_to_zero or []] = 0
            for source, target in step.kv_cache_block_copies or ():
                layer[target] = layer[source]
        names = list(step.num_scheduled_tokens)
        sampled = [self.compute(name, step.num_scheduled_tokens[name]) for name in names]
        self.output = step_output(names, sampled)
        self.output.kv_connector_output = self.connector.post_forward(step.finished_req_ids)
        return None if names else self.output

    def sample_tokens(self, _):
        return self.output

    def compute(self, name, count):
        request = self.scheduler.requests[name]
        tokens = self.tokens.setdefault(name, list(request.prompt_token_ids))
        end = request.num_computed_tokens
        start = end - count
        self.started_at.setdefault(name, start)
        labels = self.labels(tokens[:end])
        for group, table in zip(self.groups, self.scheduler.kv_cache_manager.get_block_ids(name), strict=True):
            for layer in group.layer_names:
                if not self.attend(group, layer, torch.tensor(table), labels, start):
                    self.wrong.add(name)
        if request.is_prefill_chunk:
            return []
        tokens[end:] = [int(labels[-1]) % 900]
        return tokens[-1:]

    def labels(self, tokens):
        """Returns a number for each token, which depends on the weights and on all tokens up to it."""
        return torch.tensor(list(itertools.accumulate([self.weights, *tokens], lambda *both: hash(both) >> 2))[1:])

    def cell(self, name):
        """Returns what sets each word of a token's KV apart, in one layer."""
        words = self.layers[name][0, :, 0]
        return torch.arange(words.numel()).view(words.shape) + (list(self.layers).index(name) << 32)

    def attend(self, group, name, table, labels, start):
        """Writes a step's KV into one layer, and returns whether the KV before it is right."""
        layer, size, end, policy = self.layers[name], group.block_size, len(labels), group.manager_config.params
        if group.manager_cls.__name__ == "MambaManager":
            before, now = torch.arange(max(0, start - 1), start), torch.tensor([end - 1])
            size_in_block = 1
        else:
            window = getattr(policy, "sliding_window", end + 1)
            before, now = torch.arange(max(0, start - window + 1), start), torch.arange(start, end)
            size_in_block = size
        cell = self.cell(name)

        def place(positions):
            return table[positions // size], slice(None), positions % size_in_block

        right = torch.equal(layer[place(before)], labels[before, None, None] ^ cell)
        layer[place(now)] = labels[now, None, None] ^ cell
        return right

    def sleep(self, level):
        self.connector.kv_connector.unregister_kv_caches()
        for layer in self.layers.values():
            layer.fill_(-1)
        if level > 1:
            self.weights = 0

    def wake_up(self, tags):
        self.connector.kv_connector.restore_kv_caches()

    def reload_weights(self, weights_path=None):
        self.model_config.model = weights_path or self.model_config.model
        self.weights = read_weights(self.model_config.model)

    def train(self):
        """What a user's worker extension may do."""
        self.weights += 1

    def synchronize_device(self):
        pass

    def reset_encoder_cache(self):
        pass

    def shutdown(self):
        kv_transfer.ensure_kv_transfer_shutdown()


class Core(EngineCoreProc):
    """The server's core, which lets its work end before a pause. It has no sockets."""

    def __init__(self, config):
        self.output_queue, self.engines_running = queue.Queue(), False
        with set_current_vllm_config(config):
            EngineCore.__init__(self, config, UniProcExecutor, False)


class Engine:
    """Steps a core on a thread of its own, as the server does."""

    def __init__(self, model, *flags, blocks=200, overlapped=True):
        flags = [*FLAGS, "--num-gpu-blocks-override", str(blocks), "--worker-cls", f"{__name__}.Worker", *flags]
        with has_triton():
            config = _engine_config([model, *flags, "--kv-transfer-config", json.dumps(CONNECTOR)])
        config.scheduler_config.async_scheduling = overlapped  # as on a GPU; the CPU platform turns it off
        self.core = Core(config)
        self.scheduler, self.worker = self.core.scheduler, self.core.model_executor.driver_worker.worker
        self.worker.scheduler = self.scheduler
        self.replies, self.numbers, self.jobs = {}, itertools.count(), queue.Queue()
        self.thread = threading.Thread(target=self.loop, daemon=True)
        self.thread.start()

    def loop(self):
        try:
            while True:
                if not self.core.has_work():
                    self.core._notify_idle_state_callbacks()
                while not (self.core.has_work() and self.jobs.empty()):
                    if (job := self.jobs.get()) is None:
                        return
                    job()
                self.core._process_engine_step()
                self.deliver()
        except Exception:  # every request and call would wait for it in vain
            traceback.print_exc()
            for proxy in psutil.Process().children():
                proxy.kill()
            os._exit(1)

    def deliver(self):
        while not self.core.output_queue.empty():
            for output in self.core.output_queue.get()[1].outputs:
                reply = self.replies[output.request_id]
                reply.tokens += output.new_token_ids
                if output.prefill_stats:
                    reply.cached = output.prefill_stats.num_cached_tokens
                if output.finished:
                    reply.set_result(reply)

    def between_steps(self, call):
        """Runs one of the core's utility calls, and waits for its result."""
        result = Future()

        def job():
            try:
                result.set_result(call())
            except Exception as error:
                result.set_exception(error)
            self.deliver()

        self.jobs.put(job)
        value = result.result(60)
        return value.result(60) if isinstance(value, Future) else value

    def submit(self, body):
        """Returns a future of itself, which meanwhile has the reply's tokens so far."""
        reply = Future()
        reply.name, reply.tokens, reply.cached = str(next(self.numbers)), [], 0
        prompt = body["prompt"] if isinstance(body["prompt"], list) else list(body["prompt"].encode())
        extra = {"kv_transfer_params": body.get("kv_transfer_params")}
        params = SamplingParams(max_tokens=body["max_tokens"], extra_args=extra)
        hasher = self.core.request_block_hasher
        request = Request(reply.name, prompt, params, None, cache_salt=body.get("cache_salt"), block_hasher=hasher)
        self.replies[reply.name] = reply
        self.jobs.put(lambda: self.core.add_request(request))
        return reply

    def complete(self, body):
        reply = self.submit(body).result(60)
        details = {"prompt_tokens_details": {"cached_tokens": reply.cached}}
        usage = {"prompt_tokens": len(body["prompt"]), "completion_tokens": len(reply.tokens), **details}
        return {"id": reply.name, "choices": [{"text": str(reply.tokens), "finish_reason": "length"}], "usage": usage}

    def close(self):
        self.jobs.put(None)
        self.thread.join()
        self.core.shutdown()
