"""The pass that fuses layers under `torch.compile`. Its modules import Inductor, so they load late."""
