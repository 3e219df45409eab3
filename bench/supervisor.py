"""Hands jobs to workers in order of value, and records how each one ends.

Workers build, compile and check side by side. One that is ready to be timed asks for its turn, and
all the others are paused until it is done. So nothing is compiled twice, and nothing runs beside a
timing.
"""

import re
import select
import signal
import time
from dataclasses import asdict, replace

from bench import plan
from bench.processes import Worker

_POLL_S = 0.1
_LEAST_START_LIMIT_S = 120
_SANITIZER_FINDING = re.compile(r"^========= +((?:Invalid|Misaligned|Out-of-range).*)", re.M)


class Supervisor:
    def __init__(self, results, options, slots, first_worker, log):
        self.results, self.options, self.slots, self.log = results, options, slots, log
        self.workers = [first_worker]
        self.timed = None  # the worker that has the machine to itself
        self.seen = set()  # the names of the jobs that this run has queued
        self.lacked_memory = set()
        self.queue = []
        self._extend_queue()

    def run(self, should_stop):
        """Work until nothing is left, or until `should_stop()`. Jobs that are cut stay open."""
        try:
            while not should_stop():
                if self.timed is None:
                    self._hand_out_jobs()
                    self._start_a_timing()
                if not self._busy():
                    break
                self._listen()
        finally:
            for worker in self.workers:
                worker.signal(signal.SIGKILL)  # all at once, since each takes a moment to end
            for worker in self.workers:
                worker.stop()

    def _busy(self):
        return [worker for worker in self.workers if worker.job]

    # What runs next

    def _extend_queue(self):
        planned = plan.jobs(self.results)
        self.queue += [job for job in planned if job.name not in self.seen and self._is_due(job)]
        self.seen.update(job.name for job in planned)
        # Collecting the tests takes a while, so it starts long before their turn.
        rank = {job.name: -1 if job.task == "collect" else i for i, job in enumerate(planned)}
        self.queue.sort(key=lambda job: rank.get(job.name, len(rank)))

    def _is_due(self, job):
        if job.worker != "tasks" and not self.options.tests:
            return False
        if not job.lists and not self.options.only.search(f"{job.stage}: {job.name}"):
            return False
        outcome = self.results.outcomes.get(job.name)
        if outcome is None or "missing" in outcome or "disturbed" in outcome:
            return True
        return self.options.retry and "failed" in outcome

    def _next_job(self):
        running = [worker.job for worker in self._busy()]
        if len(running) >= self.slots or any(job.alone for job in running):
            return None
        shared = [job for job in self.queue if not job.alone]
        may_be_patient = sum(job.patient for job in running) < self.slots // 4
        preferred = [job for job in shared if may_be_patient or not job.patient]
        return next(iter(preferred or shared or ([] if running else self.queue)), None)

    def _hand_out_jobs(self):
        while job := self._next_job():
            self.queue.remove(job)
            try:
                worker = self._worker_for(job)
            except FileNotFoundError as error:
                self._record(job, {"missing": str(error)})
                continue
            worker.job, worker.output, worker.running_s, worker.paused_s = job, "", 0.0, 0.0
            worker.send(asdict(job))

    def _worker_for(self, job):
        idle = [worker for worker in self.workers if not worker.job]
        chosen = next((worker for worker in idle if worker.kind == job.worker), None)
        others = [worker for worker in idle if worker is not chosen]
        no_room = chosen is None and len(self.workers) >= self.slots
        for worker in others if job.alone else others[:no_room]:
            self._retire(worker)
        if chosen is None:
            chosen = Worker(job.worker, self.options.for_workers)
            self.workers.append(chosen)
        return chosen

    def _start_a_timing(self):
        ready = [worker for worker in self.workers if worker.waiting]
        if not ready:
            return
        worker = min(ready, key=lambda worker: plan.STAGES.index(worker.job.stage))
        if worker.job.stage == plan.OTHERS and any(map(self._is_starved, self._busy())):
            return
        self.timed, worker.waiting, worker.running_s = worker, False, 0.0
        self._signal_the_others(signal.SIGSTOP)
        worker.send("go")

    def _is_starved(self, worker):
        """Whether a job of more value, such as FLA's autotuning, has been paused for too long."""
        return worker.job.stage != plan.OTHERS and worker.paused_s > self.options.budget / 4

    def _signal_the_others(self, number):
        for worker in self.workers:
            if worker is not self.timed:
                worker.signal(number)

    # What comes back

    def _listen(self):
        start, awake = time.monotonic(), [self.timed] if self.timed else list(self.workers)
        readable, _, _ = select.select(awake, [], [], _POLL_S)
        elapsed = time.monotonic() - start
        for worker in self._busy():
            if worker not in awake:
                worker.paused_s += elapsed
            elif not worker.waiting:
                worker.running_s += elapsed
        for worker in awake:
            messages = worker.read() if worker in readable else []
            if messages is None or (worker not in readable and worker.has_exited()):
                self._bury(worker)
                continue
            for message in messages:
                self._handle(worker, message)
            if worker.job and worker.running_s > (limit := self._limit(worker)):
                self._retire(worker)
                self._finish(worker, {"failed": f"hung: cut off after {limit:g} s"})

    def _limit(self, worker):
        if not worker.started:
            return max(self.options.hang_after, _LEAST_START_LIMIT_S)
        if worker is self.timed:  # everyone waits for it
            return self.options.hang_after / 2
        return self.options.hang_after * 2 ** (worker.job.slow + worker.job.patient)

    def _handle(self, worker, message):
        if "started" in message:
            worker.note_start(message["started"])
        elif "progress" in message:
            worker.running_s = 0.0
        elif "ready" in message:
            worker.waiting = True
        else:
            if message["poisoned"]:
                self._retire(worker)
            self._finish(worker, message["outcome"])

    def _bury(self, worker):
        status = self._retire(worker)
        if worker.job:
            how = signal.strsignal(-status) if status and status < 0 else f"exit status {status}"
            self._finish(worker, {"failed": f"its process died: {how}"}, status == -signal.SIGKILL)

    def _retire(self, worker):
        self.workers.remove(worker)
        return worker.stop()

    def _finish(self, worker, outcome, killed=False):
        job, worker.job = worker.job, None
        if worker is self.timed:
            self._signal_the_others(signal.SIGCONT)
            self.timed = None
        if worker.kind == "sanitizer":
            outcome = _sanitizer_verdict(worker.output) or outcome
        if "failed" in outcome:
            self.log.write(f"==== {job.name}\n{outcome['failed']}\n{worker.output}\n")
            lacked_memory = killed or "out of memory" in outcome["failed"]
            if lacked_memory and self.slots > 1 and not job.alone:
                self._try_again(job)
                return
        self._record(job, outcome)

    def _try_again(self, job):
        """First at the end of its stage, beside other neighbours, and then alone."""
        place = sum(plan.STAGES.index(x.stage) <= plan.STAGES.index(job.stage) for x in self.queue)
        self.queue.insert(place, replace(job, alone=job.name in self.lacked_memory))
        self.lacked_memory.add(job.name)

    def _record(self, job, outcome):
        if outcome != self.results.outcomes.get(job.name):
            self.results.append({"job": job.name, **outcome})
        if "failed" in outcome:
            print(f"FAILED  {job.name}: {outcome['failed']}", flush=True)
        elif job.worker == "tasks" and "missing" not in outcome:
            print(f"done    {job.name}", flush=True)
        if job.lists:
            self._extend_queue()


def _sanitizer_verdict(output):
    if "Device not supported" in output:
        return {"missing": "compute-sanitizer does not support this device"}
    finding = _SANITIZER_FINDING.search(output)
    return finding and {"failed": finding[1]}
