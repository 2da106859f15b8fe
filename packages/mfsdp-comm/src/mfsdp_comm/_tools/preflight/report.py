"""What preflight finds, as data and as text."""

from dataclasses import dataclass, field
from typing import NamedTuple

from mfsdp_comm._errors import name_ranks

Facts = dict[str, str]
ABSENT = "(absent)"


class Problem(NamedTuple):
    cause: str
    cure: str


@dataclass
class Failure:
    node: str
    ranks: list[int]
    check: str
    cause: str
    cure: str


@dataclass
class Report:
    backend: str
    device: str
    nodes: dict[str, list[int]] = field(default_factory=dict)  # Each node's ranks.
    facts: Facts = field(default_factory=dict)  # Those on which all nodes agree.
    differences: dict[str, Facts] = field(default_factory=dict)  # By fact, then by node.
    passed: list[str] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)

    def compare(self, facts_by_node: dict[str, Facts]) -> None:
        for name in dict.fromkeys(name for facts in facts_by_node.values() for name in facts):
            values = {node: facts.get(name, ABSENT) for node, facts in facts_by_node.items()}
            if len(set(values.values())) == 1:
                self.facts[name] = next(iter(values.values()))
            else:
                self.differences[name] = values

    def node_of(self, rank: int) -> str:
        return next((node for node, ranks in self.nodes.items() if rank in ranks), "unknown node")

    def fail(self, rank: int, check: str, problem: Problem) -> None:
        """Ranks of one node that have the same problem share an entry."""
        node = self.node_of(rank)
        for failure in self.failures:
            if (failure.node, failure.check, failure.cause) == (node, check, problem.cause):
                failure.ranks.append(rank)
                return
        self.failures.append(Failure(node, [rank], check, *problem))


def format_report(report: Report) -> str:
    nodes = [f"{node}: {name_ranks(ranks)}" for node, ranks in report.nodes.items()]
    lines = [f"Backend {report.backend} on {report.device}", *_indent(nodes)]
    lines += ["", "On every node", *_indent([f"{k}: {v}" for k, v in report.facts.items()])]
    if report.differences:
        lines += ["", "Nodes differ in"]
    for name, values in report.differences.items():
        lines += _indent([name, *_indent(_by_value(values))])
    lines += ["", *(f"ok      {check}" for check in report.passed)]
    for failure in report.failures:
        lines.append(f"FAILED  {failure.check}: {failure.node}, {name_ranks(failure.ranks)}")
        lines += _indent(f"Cause: {failure.cause}\nCure: {failure.cure}".splitlines())
    return "\n".join([*lines, "", f"Preflight {'failed' if report.failures else 'passed'}."])


def _by_value(values: Facts) -> list[str]:
    nodes_with: dict[str, list[str]] = {}
    for node, value in values.items():
        nodes_with.setdefault(value, []).append(node)
    return [f"{', '.join(nodes)}: {value}" for value, nodes in nodes_with.items()]


def _indent(lines: list[str]) -> list[str]:
    return [f"  {line}" for line in lines]
