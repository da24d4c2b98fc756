"""A mapper chain: the squares of some integers, and their sum."""

from dataclasses import dataclass

from prefect_builders.mapreduce import ChainReducer


class Stage:
    def __init__(self, data):
        self.data = data


@dataclass(frozen=True)
class Integer:
    value: int

    class FromInt(Stage):
        def run(self):
            return [Integer(number) for number in self.data]

    class Square(Stage):
        def run(self):
            return [Integer(integer.value**2) for integer in self.data]

    class ToList(Stage):
        def run(self):
            return [integer.value for integer in self.data]

    class Sum(Stage):
        def run(self):
            return sum(integer.value for integer in self.data)


squares = ChainReducer.build_with(
    [Integer.FromInt, Integer.Square], Integer.ToList, ([2, 5, 7, 9],)
)
total = ChainReducer.build_with([Integer.FromInt, Integer.Square], Integer.Sum, ([2, 5, 7, 9],))

if __name__ == "__main__":
    print(squares.run(), total.run())
