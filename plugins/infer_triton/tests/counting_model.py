"""A model for Triton's Python backend that stands in for FasterTransformer or TensorRT-LLM, which need a GPU.

It counts up from the prompt's last id, with minus a hundredth of each id as its log-probability, and logs its inputs.
"""

import json
import threading
import time

import numpy as np
import triton_python_backend_utils as backend

FAILS, WAITS, STRAYS = 0, 1, 2  # what a prompt that begins with one of these does


class TritonPythonModel:
    def initialize(self, arguments):
        self.config = json.loads(arguments["model_config"])
        self.is_decoupled = backend.using_decoupled_model_transaction_policy(self.config)
        self.id_type = backend.triton_string_to_numpy(self.config["output"][0]["data_type"])

    def execute(self, requests):
        if not self.is_decoupled:
            return [list(self.responses(request))[-1] for request in requests]
        for request in requests:
            threading.Thread(target=self.stream, args=(request, request.get_response_sender())).start()
        return None

    def stream(self, request, sender):
        for response in self.responses(request):
            sender.send(response)
        sender.send(flags=backend.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

    def responses(self, request):
        given = {tensor.name(): tensor.as_numpy().ravel().tolist() for tensor in request.inputs()}
        print("inputs", json.dumps(given), flush=True)
        prompt, (count,), (streams,) = given["input_ids"], given["request_output_len"], given.get("streaming", [False])
        if prompt[0] == FAILS:
            yield backend.InferenceResponse(error=backend.TritonError("The prompt is unlucky."))
            return
        new = list(range(prompt[-1] + 1, prompt[-1] + 1 + count)) if prompt[0] != STRAYS else [9999]
        new = new[: new.index(end)] if (end := given.get("end_id", [None])[0]) in new else new
        is_excluded = given.get("exclude_input_in_output", ["exclude_input_in_output" in self.config["parameters"]])[0]
        for done in range(min(len(new), 1), len(new) + 1):
            ids = new[done - 1 : done] if streams else new[:done] if is_excluded else prompt + new[:done]
            scores = [-token / 100 for token in new[:done]] + [0] * (0 if streams else count - done)
            yield backend.InferenceResponse(
                [
                    backend.Tensor("output_ids", np.array([[[*ids, 0, 0]]], self.id_type)),
                    backend.Tensor("sequence_length", np.array([[len(ids)]], self.id_type)),
                    backend.Tensor("output_log_probs", np.array([[scores]], np.float32)),
                ]
            )
            while prompt[0] == WAITS and self.is_decoupled:
                if request.is_cancelled():
                    print("cancelled", prompt, flush=True)
                    return
                time.sleep(0.01)
