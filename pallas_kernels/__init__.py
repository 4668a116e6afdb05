"""The Pallas kernels, by back end and by family. Each is imported when a call first considers it.

An operator's file has two functions. One takes the operator's argument record and runs the kernel. `support`
takes its spec, and says whether the kernel can run the call and whether it should.
"""
