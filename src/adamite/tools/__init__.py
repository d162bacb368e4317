"""The functions that take an optimizer: conversion, exports, the average of the weights and `explain`."""
