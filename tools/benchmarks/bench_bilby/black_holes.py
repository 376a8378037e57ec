"""A simulated merger of two black holes, seen by both LIGO detectors in Gaussian noise."""

import math

import bilby
import lal
import lalsimulation
import numpy as np
from bilby.core.prior import Cosine, PowerLaw, PriorDict, Sine, Uniform

MERGER_TIME = 1126259642.413
LOWEST_FREQUENCY, HIGHEST_FREQUENCY, REFERENCE_FREQUENCY = 25.0, 512.0, 50.0
# The true value and the prior of each parameter. A problem frees the first few.
PARAMETERS = {
    "chirp_mass": (28.1, Uniform(25, 35)),
    "mass_ratio": (0.8, Uniform(0.25, 1)),
    "luminosity_distance": (2000.0, PowerLaw(2, 100, 5000)),
    "theta_jn": (0.4, Sine()),
    "phase": (1.3, Uniform(0, 2 * np.pi, boundary="periodic")),
    "geocent_time": (MERGER_TIME, Uniform(MERGER_TIME - 0.1, MERGER_TIME + 0.1)),
    "psi": (2.659, Uniform(0, np.pi, boundary="periodic")),
    "chi_1": (0.2, Uniform(-0.8, 0.8)),
    "chi_2": (-0.1, Uniform(-0.8, 0.8)),
    "ra": (1.375, Uniform(0, 2 * np.pi, boundary="periodic")),
    "dec": (-1.2108, Cosine()),
}


class Transient(bilby.Likelihood):
    """bilby's `GravitationalWaveTransient` without its bookkeeping, which is most of its time."""

    def __init__(self, detectors):
        super().__init__()
        self.detectors = detectors
        self.band = detectors[0].frequency_mask
        self.frequencies = detectors[0].frequency_array[self.band]
        spectra = np.array([one.power_spectral_density_array[self.band] for one in detectors])
        self.whitening = 2 / np.sqrt(spectra)
        self.strains = self.whitening * [
            one.frequency_domain_strain[self.band] for one in detectors
        ]
        self.calls, self.place = 0, None

    def noise_log_likelihood(self):
        return -0.5 * np.vdot(self.strains, self.strains).real

    def log_likelihood(self, parameters):
        return self.log_likelihood_ratio(parameters) + self.noise_log_likelihood()

    def log_likelihood_ratio(self, parameters):
        self.calls += 1
        p, ratio = parameters, parameters["mass_ratio"]
        mass = p["chirp_mass"] * (1 + ratio) ** 0.2 / ratio**0.6 * lal.MSUN_SI
        waveform = lalsimulation.SimIMRPhenomDGenerateFD(
            *(p["phase"], REFERENCE_FREQUENCY, 1.0, mass, mass * ratio, p["chi_1"], p["chi_2"]),
            *(LOWEST_FREQUENCY, HIGHEST_FREQUENCY, p["luminosity_distance"] * 1e6 * lal.PC_SI),
            *(None, lalsimulation.NoNRT_V),
        ).data.data[self.band]
        if (place := (p["ra"], p["dec"], p["geocent_time"], p["psi"])) != self.place:
            self.place, self.responses = place, self.respond(*place)
        cosine = math.cos(p["theta_jn"])
        plus, cross = self.responses
        signal = (plus * ((1 + cosine**2) / 2) - cross * (1j * cosine)) * waveform
        return np.vdot(signal, self.strains - signal / 2).real

    def respond(self, ra, dec, time, psi):
        """Shape (polarization, detector, frequency), whitened."""
        patterns = [
            [one.antenna_response(ra, dec, time, psi, mode) for one in self.detectors]
            for mode in ("plus", "cross")
        ]
        delays = [
            time - one.strain_data.start_time + one.time_delay_from_geocenter(ra, dec, time)
            for one in self.detectors
        ]
        shifts = np.exp(-2j * np.pi * np.outer(delays, self.frequencies))
        return np.array(patterns)[..., None] * (shifts * self.whitening)


def problem(n_free):
    """The likelihood and the priors, with the first `n_free` parameters free."""
    bilby.core.utils.random.seed(1)
    generator = bilby.gw.WaveformGenerator(
        duration=1,
        sampling_frequency=2 * HIGHEST_FREQUENCY,
        frequency_domain_source_model=bilby.gw.source.lal_binary_black_hole,
        waveform_arguments={
            "waveform_approximant": "IMRPhenomD",
            "reference_frequency": REFERENCE_FREQUENCY,
            "minimum_frequency": LOWEST_FREQUENCY,
        },
    )
    detectors = bilby.gw.detector.InterferometerList(["H1", "L1"])
    for detector in detectors:
        detector.minimum_frequency = LOWEST_FREQUENCY
    detectors.set_strain_data_from_power_spectral_densities(
        2 * HIGHEST_FREQUENCY, duration=1, start_time=MERGER_TIME - 0.8
    )
    truth = {name: value for name, (value, _) in PARAMETERS.items()}
    detectors.inject_signal(waveform_generator=generator, parameters=dict(truth))
    free = {name: prior for name, (_, prior) in list(PARAMETERS.items())[:n_free]}
    priors = PriorDict(truth | free)

    likelihood = Transient(detectors)
    standard = bilby.gw.GravitationalWaveTransient(detectors, generator)
    for point in (priors.sample() for _ in range(20)):
        np.testing.assert_allclose(
            likelihood.log_likelihood_ratio(point), standard.log_likelihood_ratio(point), rtol=1e-6
        )
    likelihood.calls = 0
    return likelihood, priors
