import unittest

from stats import median


class MedianTest(unittest.TestCase):
    def test_one_value(self) -> None:
        self.assertEqual(median([7]), 7)

    def test_any_order(self) -> None:
        self.assertEqual(median([9, 1, 5]), 5)

    def test_even_count(self) -> None:
        self.assertEqual(median([4, 1, 3, 2]), 2.5)
