from benchmarks.usage_reports import switch_off_for_tests

switch_off_for_tests()
