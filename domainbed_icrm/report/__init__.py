"""In stages: read -> select -> tables | figures -> page."""
