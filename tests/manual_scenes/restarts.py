"""The page on restarts has whole programs, which need ranks that die."""

from . import Pages

pages = Pages("docs/restarts.md")
pages.run_elsewhere("def resume", "recovery/restarted_job.py")
pages.run_elsewhere("signal.pause", "recovery/test_three_hosts.py")
pages.run_elsewhere("is_host=false", "recovery/test_three_hosts.py")
pages.run_elsewhere("whole_replicas", "recovery/test_hsdp_survivors.py")
