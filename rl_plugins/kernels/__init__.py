"""Kernels compiled with numba: dense layers, action distributions, optimiser steps and random numbers."""
