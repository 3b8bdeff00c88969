"""Inference runtimes and the timing loop. This package never imports torch.

`bench --ssh` runs the modules that `kdtool.deploy.ssh.REMOTE_MODULES` lists on the device. They must run on
Python 3.10, and import only each other, NumPy and the runtime's own library.
"""
