"""Vector kernels: building LLVM code, compiling it for the host, and launching it."""
