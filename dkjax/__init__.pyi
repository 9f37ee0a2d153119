# The public names. `lazy_loader` reads this file at run time, and type checkers read it too.

from . import theory as theory
from .display import plots as plots
from .display.progress_bar import progress_bar as progress_bar
from .files.checkpoints import Checkpoints as Checkpoints
from .files.store import load as load
from .files.store import save as save
from .network.ball import Radii as Radii
from .network.ball import project as project
from .network.layers import Layer as Layer
from .network.layers import Network as Network
from .network.layers import activations as activations
from .network.layers import forward as forward
from .network.layers import init_network as init_network
from .network.rescaling import canonical as canonical
from .posterior.prior import ball_prior as ball_prior
from .posterior.prior import sample_prior as sample_prior
from .posterior.sampling import sample_posterior as sample_posterior
from .regression.regressor import Regressor as Regressor
from .shrinking.analyze import analyze as analyze
from .shrinking.shrink import shrink as shrink
from .shrinking.single_layer import shrink_layer as shrink_layer
from .spectra.gram import degrees_of_freedom as degrees_of_freedom
from .spectra.gram import gram as gram
from .spectra.gram import gram_eigenvalues as gram_eigenvalues
from .spectra.gram import gram_eigh as gram_eigh
from .spectra.gram import leverage_scores as leverage_scores
from .spectra.moments import Moments as Moments
from .spectra.spectrum import Spectrum as Spectrum
from .spectra.spectrum import UnresolvedWarning as UnresolvedWarning
from .spectra.stream import spectrum as spectrum
from .theory.estimate_table import estimate_bounds as estimate_bounds
from .training.erm import fit_erm as fit_erm

__version__: str
