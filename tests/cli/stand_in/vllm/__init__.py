"""As much of vLLM as `compare` uses: an engine that schedules requests, on a clock of its own.

STAND_IN has a JSON object with the settings of each side: "stock", "ours" and "without PART".
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace as Record

LINE = "sm12x_gemm 0 takes 99% of a decode token's weight bytes, and runs moe, linear. Left to vLLM: topk (why)."
DEFAULTS = {"decode_us": 1000, "request_us": 0, "token_us": 10, "start_s": 40, "room": 64, "drafted": 0, "shift": 0}
SamplingParams = Record
now = 0.0


def clock():
    return now


class AsyncEngineArgs(argparse.Namespace):
    @staticmethod
    def add_cli_args(parser):
        for name in ("model", "load-format", "worker-extension-cls", "speculative-config", "api-key", "host"):
            parser.add_argument(f"--{name}")
        for name, default in (("max-model-len", 8192), ("max-num-seqs", 256), ("pipeline-parallel-size", 1)):
            parser.add_argument(f"--{name}", type=int, default=default)
        parser.set_defaults(skip_tokenizer_init=False)
        return parser

    from_cli_args = staticmethod(lambda args: args)


def _server_parser(parser):
    parser.add_argument("model_tag")
    return AsyncEngineArgs.add_cli_args(parser)


def _misbehave(settings):
    """`core` stands for an engine's other processes: it outlives its parent, and ignores SIGTERM."""
    if file := settings.get("core"):
        core = subprocess.Popen(["sh", "-c", "trap '' TERM; echo; exec sleep 600"], stdout=subprocess.PIPE)
        core.stdout.readline()
        with open(file, "a") as pids:
            print(os.getpid(), core.pid, file=pids)
    if settings.get("hangs"):
        time.sleep(600)
    if settings.get("crashes"):
        print("last words")
        os.kill(os.getpid(), signal.SIGKILL)
    if error := settings.get("error"):
        print(f"WARNING 01-02 [import_utils.py:1] ImportError: harmless\nERROR 01-02 [core.py:1] {error}")
        raise RuntimeError("Engine core initialization failed. See root cause above.")


class LLMEngine:
    def __init__(self, args, context):
        global now
        off = os.environ.get("SM12X_GEMM_DISABLE")
        side = "stock" if os.environ["SM12X_GEMM_TAKEOVER"] == "0" else f"without {off}" if off else "ours"
        self.settings = DEFAULTS | json.loads(os.environ["STAND_IN"]).get(side, {})
        _misbehave(self.settings)
        now += self.settings["start_s"]
        fields = json.loads(Path(args.model, "config.json").read_text())
        model = Record(architecture="TinyForCausalLM", quantization="fp8", hf_text_config=Record(**fields))
        vars(model).update(vars(args), get_vocab_size=lambda: 1000)
        ranks = Record(world_size=1, pipeline_parallel_size=args.pipeline_parallel_size)
        self.vllm_config = Record(
            model_config=model, scheduler_config=args, parallel_config=ranks, speculative_config=None
        )
        self.requests, self.steps = {}, []

    from_engine_args = classmethod(lambda kind, *arguments: kind(*arguments))

    def get_tokenizer(self):
        return Record(encode=lambda text, add_special_tokens: list(text.encode()[:200]))

    def add_request(self, name, prompt, options):
        assert len(prompt) + options.max_tokens <= self.vllm_config.model_config.max_model_len
        self.requests[name] = Record(prompt=prompt, options=options, made=[])

    def abort_request(self, names):
        self.requests = {name: each for name, each in self.requests.items() if name not in names}

    def _tables(self, tokens):
        return [{token: Record(logprob=-token / 100 + self.settings["shift"])} for token in tokens]

    def step(self):
        """Prefills one request, and decodes those that have begun."""
        global now
        settings, outputs = self.settings, []
        running = [name for name, each in self.requests.items() if each.made]
        new = [name for name in self.requests if name not in running][: int(len(running) < settings["room"])]
        if len(running) == settings.get("dies_at"):
            raise RuntimeError("an illegal memory access")
        graph = settings["decode_us"] + settings["request_us"] * len(running) if running else 0
        whole = graph + settings["token_us"] * sum(len(self.requests[name].prompt) for name in new)
        now += max(whole, settings.get("host_us", 0)) / 1e6
        self.steps.append((whole + 70 * bool(running), graph))
        for name in running + new:
            each = self.requests[name]
            each.made += [7 * len(each.made) % 1000] * (1 + settings["drafted"] * bool(each.made))
            del each.made[each.options.max_tokens :]
            output = Record(request_id=name, finished=len(each.made) == each.options.max_tokens)
            output.outputs = [Record(token_ids=list(each.made))]
            if output.finished:
                output.prompt_logprobs = [None, *self._tables(each.prompt[1:])]
                output.outputs[0].logprobs = self._tables(each.made)
                del self.requests[name]
            outputs.append(output)
        return outputs

    def collective_rpc(self, method):
        if method == "sm12x_describe":
            weights = self.settings.get("weights", "same") if self.vllm_config.model_config.load_format else None
            line = self.settings.get("absent", LINE)
            return [{"gpu": "Test Card", "plugin": line, "is_plugin_in_use": line == LINE, "random_weights": weights}]
        steps, self.steps = self.steps, []
        return [steps]


MODULES = {
    "vllm.engine.arg_utils": Record(AsyncEngineArgs=AsyncEngineArgs),
    "vllm.entrypoints.common.cli_args": Record(make_arg_parser=_server_parser),
    "vllm.inputs": Record(tokens_input=lambda tokens, cache_salt: tokens),
    "vllm.usage.usage_lib": Record(UsageContext=Record(OPENAI_API_SERVER=None)),
    "vllm.utils.argparse_utils": Record(FlexibleArgumentParser=argparse.ArgumentParser),
    "vllm.v1.engine.llm_engine": Record(LLMEngine=LLMEngine),
}
if "pytest" not in sys.modules:
    packages = {name.rsplit(".", depth)[0] for name in MODULES for depth in (1, 2)} - {"vllm"}
    sys.modules.update({name: Record(__path__=[]) for name in packages} | MODULES)
    time.perf_counter = clock
