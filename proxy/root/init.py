"""The duties of PID 1, for when Lifeline is a container's first process."""

import os
import signal

_FORWARDED = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR2}
_SI_KERNEL = 0x80


def fork_from_init() -> None:
    """As PID 1, forks: the child returns, and the parent stays to reap orphans and pass on signals."""
    if os.getpid() != 1:
        return
    awaited = {*_FORWARDED, signal.SIGCHLD}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    child = os.fork()
    if child == 0:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return
    while True:
        received = signal.sigwaitinfo(awaited)
        # The terminal sends Ctrl-C to the child too, and a second one would cut its drain short.
        typed = received.si_signo == signal.SIGINT and received.si_code == _SI_KERNEL
        if received.si_signo in _FORWARDED and not typed:
            os.kill(child, received.si_signo)
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == child:
                code = os.waitstatus_to_exitcode(ended[1])
                os._exit(code if code >= 0 else 128 - code)
