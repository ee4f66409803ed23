"""Registers a PrivateUse1 back end with two devices, and prints what placewise makes of it."""

import json
import types

import torch

import placewise as pw


class Backend(types.ModuleType):
    index = 0

    def is_available(self):
        return True

    def device_count(self):
        return 2

    def current_device(self):
        return self.index

    def set_device(self, index):
        self.index = index

    def mem_get_info(self, index):
        return 1, 2

    def get_amp_supported_dtype(self):
        return [torch.float16]


class OwnScaler(torch.amp.GradScaler):
    def __init__(self, **options):
        super().__init__("qaic", **options)


class Inheritor(torch.amp.GradScaler):
    pass


def describe(scaler):
    return type(scaler).__name__, scaler._device, scaler.is_enabled()


def error_of(call):
    try:
        call()
    except Exception as error:
        return type(error).__name__


backend = Backend("torch.qaic")
torch.utils.rename_privateuse1_backend("qaic")
torch._register_device_module("qaic", backend)

facts = {"auto": str(pw.resolve()), "gpu:1": str(pw.resolve("gpu:1")), "memory": pw.memory()}
with pw.Stage("train", 1).using():
    facts["index in a stage"] = pw.device_index(type="qaic")
facts["index afterwards"] = pw.device_index(type="qaic")
facts["generic scaler"] = describe(pw.grad_scaler("qaic:1"))
backend.amp = types.SimpleNamespace(GradScaler=OwnScaler)
facts["own scaler"] = describe(pw.Stage("train", precision="fp16").scaler)
facts["own scaler for bfloat16"] = describe(pw.grad_scaler("qaic", torch.bfloat16))
backend.amp.GradScaler = Inheritor
facts["inherited constructor"] = describe(pw.grad_scaler())
facts["auto precision"] = str(pw.Stage("train", precision="auto").dtype)
facts["bf16"] = error_of(lambda: pw.Stage("train", precision="bf16").dtype)
facts["qaic:2"] = error_of(lambda: pw.resolve("qaic:2"))
print(json.dumps(facts))
