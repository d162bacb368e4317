"""The public functions that take an optimizer: conversion, exports, the EMA, `explain` and `statistics`."""
