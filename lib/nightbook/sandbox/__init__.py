"""Running a command so that it harms no file and leaves no process. It needs only the standard library.

`keeper` is the process that starts the command and ends it. It protects files in the best way that the kernel allows:

1. `overlay`: the command's changes go to a private layer.
2. `workfolder` and `landlock`: it works in a copy of its folder, and the kernel refuses all writes elsewhere.
3. `workfolder` alone.

Through `seccomp`, some system calls wait for the keeper. `writes` answers those that change a file under the last two
ways, and `programs` those that start a program.
"""
